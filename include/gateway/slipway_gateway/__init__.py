"""The gateway: keys, limits, weights, affinity and counting. It logs no text, and keeps some only if an owner asks."""
