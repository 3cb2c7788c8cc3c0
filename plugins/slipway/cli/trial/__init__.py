"""`slipway preflight` and `slipway try`: a run's stages, with processes for pods and a folder for S3."""
