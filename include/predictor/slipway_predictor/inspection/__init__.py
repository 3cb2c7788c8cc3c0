"""`inspect`: transformers judges a build as it is planned, with no weights and no GPU."""
