"""Quotas and GPU time."""
