"""Keys, quotas, GPU time and tokens."""
