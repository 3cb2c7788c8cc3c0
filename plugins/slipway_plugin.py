"""Registers the plugin where this repository is dropped into an Airflow project without being installed."""

from importlib.metadata import entry_points

# Found both here and by its entry point, it would be an error.
if not entry_points(group="airflow.plugins", name="slipway"):
    from slipway.web.plugin import SlipwayPlugin  # noqa: F401
