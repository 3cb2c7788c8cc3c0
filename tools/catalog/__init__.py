"""Generates the catalog of families, by asking transformers and vLLM and trying each family."""
