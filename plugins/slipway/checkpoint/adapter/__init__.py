"""LoRA adapters, and how each is merged into its base."""
