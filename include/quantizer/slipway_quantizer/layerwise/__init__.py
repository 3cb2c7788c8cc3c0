"""Builds that run the model, one layer at a time: to calibrate it, and to measure what quantizing lost."""
