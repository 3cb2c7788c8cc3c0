"""The checks that a service must pass before it is published."""
