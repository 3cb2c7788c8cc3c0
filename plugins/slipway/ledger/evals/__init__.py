"""Suites, the evaluations that a request needs, and their results."""
