"""The objects that Slipway asks the cluster for."""
