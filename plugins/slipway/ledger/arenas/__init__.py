"""Arenas: who is in them, their votes, and their judging."""
