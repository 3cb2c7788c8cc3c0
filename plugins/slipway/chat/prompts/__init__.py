"""Turns a chat into a prompt that fits a model's window."""
