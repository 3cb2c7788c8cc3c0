"""Runs: the submission that each holds, its stages, its tries and its webhooks."""
