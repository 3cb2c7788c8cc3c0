"""Submissions from admission to cleanup, and the builds that they claim."""
