"""Stands in for a node and its scheduler: runs each pod's one container as a process."""
