"""Tells the outside: alerts, asset events, metrics and webhooks."""
