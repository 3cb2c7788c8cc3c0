"""A submission: its fields, its defaults and its statuses."""
