"""Text in, `Submission` out: decode, parse, check limits, normalize, repair and validate."""
