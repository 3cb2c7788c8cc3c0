"""The forms in which models call tools, and reading those calls."""
