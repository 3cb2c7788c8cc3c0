"""Reads a model's calls of tools as they are written. What could be read in two ways stays text."""
