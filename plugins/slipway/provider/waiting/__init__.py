"""Waits that several operators share."""
