"""The task that cleans up after runs that died."""
