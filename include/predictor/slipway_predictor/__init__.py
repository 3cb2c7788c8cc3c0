"""Serves a stored build over KServe's V1 protocol: best of N candidates, ranked by a reward model."""
