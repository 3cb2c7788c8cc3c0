"""Converts one block of a tensor, on a CPU or a GPU."""
