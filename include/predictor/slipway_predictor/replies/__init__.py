"""Turns a model's tokens into its reasoning and its reply."""
