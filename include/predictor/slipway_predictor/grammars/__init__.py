"""Constrains a reply to a schema, or to calls of tools. Both engines take the same llguidance grammar."""
