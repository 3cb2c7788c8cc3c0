"""The gateway: keys, limits, weights, affinity and counting. It keeps and logs no text of a request or a reply."""
