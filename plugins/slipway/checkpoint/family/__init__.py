"""Which family of model a repo holds, and what follows from its config."""
