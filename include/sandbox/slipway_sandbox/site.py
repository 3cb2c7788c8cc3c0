"""The sandbox's own site file, from which `slipway init` makes its values and policies."""

import os
from pathlib import Path

from slipway.installation.folder import write_folder
from slipway.installation.site import SECRET_SETTINGS, Site, read_site
from slipway.settings import Settings
from slipway_sandbox.cpu_settings import CPU_SETTINGS
from slipway_sandbox.home import Home

_DEFAULTS = CPU_SETTINGS | {
    "SLIPWAY_MODEL_BUCKET": "slipway-models",
    "SLIPWAY_REWARD_BUCKET": "slipway-rewards",
    "SLIPWAY_CACHE_CLAIM": "slipway-cache",
    "SLIPWAY_CACHE_GB": "10",
    "SLIPWAY_ENDPOINT_TYPE": "LoadBalancer",  # The node gives each a port on loopback.
    "SLIPWAY_ADMINS": '["admin"]',
    "SLIPWAY_POLL_S": "1",
    "SLIPWAY_DEFER_AFTER_S": "10",
    "SLIPWAY_RETRY_DELAY_S": "3",
}


def folder_of(home: Home) -> Path:
    return home.path / "site"


def init(home: Home) -> Site:
    """With the sandbox's settings, under any that the user has set."""
    names = {f"SLIPWAY_{name.upper()}" for name in Settings.model_fields.keys() - SECRET_SETTINGS}
    settings = _DEFAULTS | {name: value for name, value in os.environ.items() if name in names and value}
    own = {
        "registry": "registry.example.com",
        "bucket": settings.pop("SLIPWAY_MODEL_BUCKET"),
        "create_buckets": True,
        "s3_keys": True,
        "airflow_url": f"{home.url('airflow')}/airflow",
    }
    file = home.write("site.json", {**own, **settings, "SLIPWAY_GATEWAY_URL": home.url("gateway")})
    write_folder(site := read_site(file.read_bytes()), folder_of(home))
    return site
