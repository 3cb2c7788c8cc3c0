"""`slipway hub-token`."""

import getpass
import sys

import typer

from slipway.accounts.sources import HubToken
from slipway.cli.connection import connect
from slipway.cli.conventions import AsJson, emit
from slipway.cli.display import line
from slipway.submission.intake.decode import decode


def _show(token: HubToken) -> None:
    whose = f", as {token.account}" if token.account else ""
    line("token", f"It works{whose}." if token.works else "The Hub refuses it." if token.is_set else "None is set.")


def set_(as_json: AsJson = False) -> None:
    """Set the token with which your private and gated repos are read. It is asked for, or read from stdin.

    Example: `printenv HF_TOKEN | slipway hub-token set`
    """
    token = getpass.getpass("Token: ") if sys.stdin.isatty() else decode(sys.stdin.buffer.read(4096))
    with connect() as client:
        emit(client.set_hub_token(token), as_json, _show)


def check(as_json: AsJson = False) -> None:
    """Ask the Hub whether your token works. It exits with 1 if not.

    Example: `slipway hub-token check`
    """
    with connect() as client:
        emit(token := client.hub_token(), as_json, _show)
    raise typer.Exit(int(not token.works))


def remove(as_json: AsJson = False) -> None:
    """Remove your token. What is deployed goes on serving.

    Example: `slipway hub-token remove`
    """
    with connect() as client:
        emit(client.remove_hub_token(), as_json, _show)
