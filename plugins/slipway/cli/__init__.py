"""The `slipway` command. Commands import what they need when they run, so that the others start quickly."""
