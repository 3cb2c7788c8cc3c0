"""Decides what a submission needs before any pod starts: its builds, its limits and the sizes of its pods."""
