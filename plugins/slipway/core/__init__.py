"""Errors and small types that every package shares. It does no I/O."""
