"""Thin shells: each opens a stage, and leaves the rules to the layers below."""
