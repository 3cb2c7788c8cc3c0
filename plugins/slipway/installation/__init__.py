"""From one file of a site's values to all that installs Slipway there."""
