"""`slipway-gateway`, the gateway pod's program."""

import argparse
import os

import uvloop
from kubernetes.client import ApiClient
from kubernetes.config import load_config

from slipway import __version__
from slipway.core.errors import Code, SlipwayError
from slipway.ledger.database import Ledger
from slipway.pod_main import program, raise_file_limit
from slipway.settings import Settings
from slipway_gateway.pods import Pods
from slipway_gateway.server import serve


def main() -> None:
    parser = argparse.ArgumentParser(prog="slipway-gateway", description="Lead apps' requests to deployed models.")
    parser.add_argument("--host", default=os.environ.get("SLIPWAY_LISTEN_HOST", "127.0.0.1"))
    parser.add_argument("--port", type=int, default=os.environ.get("PORT", "8080"))
    parser.add_argument("--version", action="version", version=__version__)
    arguments = parser.parse_args()
    with program("gateway"):
        if not (url := Settings.load().ledger_url):
            raise SlipwayError(
                Code.INTERNAL_ERROR, "SLIPWAY_LEDGER_URL is not set.", "Install the gateway with Slipway's chart."
            )
        load_config()
        raise_file_limit()
        pods, ledger = Pods(ApiClient(), os.environ.get("HOSTNAME", "")), Ledger(url.get_secret_value())
        uvloop.run(serve(pods, ledger, arguments.host, arguments.port))
