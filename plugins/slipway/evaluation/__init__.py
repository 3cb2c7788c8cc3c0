"""Measures deployed models: the gate, capacity and comparisons."""
