"""Pure rules and the models that they work on. Nothing here does I/O."""
