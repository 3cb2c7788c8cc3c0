"""Checks on the installation itself, which tell its faults from a submitter's."""
