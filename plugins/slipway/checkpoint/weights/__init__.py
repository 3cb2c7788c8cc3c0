"""A repo's tensors, known from their headers alone."""
