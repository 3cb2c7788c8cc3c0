"""Blind battles between submissions, their ratings, and who is retired. It does no I/O."""
