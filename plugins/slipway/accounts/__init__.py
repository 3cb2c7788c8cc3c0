"""Who may do what, and who spent what."""
