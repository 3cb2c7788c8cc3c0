"""Reads a model repo, on the Hub or in a folder, and judges it without torch and without running its code."""
