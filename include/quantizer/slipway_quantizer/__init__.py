"""Streams a model from the Hub or a folder, through quantization, into S3 or a folder."""
