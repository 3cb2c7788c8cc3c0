"""Moves blocks from the source, through the workers, to the store."""
