"""Slipway: from a Hugging Face repo to a checked KServe InferenceService, or back to nothing."""

__version__ = "0.3.0"
