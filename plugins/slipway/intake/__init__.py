"""Turns what a submitter sent into a Submission: parse, check limits, normalize, repair, validate."""
