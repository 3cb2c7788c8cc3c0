"""What Airflow loads."""

import base64
from pathlib import Path

from airflow.plugins_manager import AirflowPlugin

from slipway.provider.preload import preload
from slipway.web.addresses import PREFIX, address
from slipway.web.app import create_app

preload()

_ICON = (
    "data:image/svg+xml;base64,"
    + base64.b64encode((Path(__file__).parent / "pages/static/icon.svg").read_bytes()).decode()
)


class SlipwayPlugin(AirflowPlugin):
    name = "slipway"
    fastapi_apps = [{"name": "Slipway", "app": create_app(), "url_prefix": PREFIX}]  # noqa: RUF012
    external_views = [  # noqa: RUF012
        {
            "name": "Slipway",
            "href": address(PREFIX, ""),
            "url_route": "slipway",
            "destination": "nav",
            "nav_top_level": True,
            "icon": _ICON,
        }
    ]
