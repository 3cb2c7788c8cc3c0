"""Where builds and specs are kept: a prefix in S3, or a folder."""
