"""The stress gate: load, statistics and verdict."""
