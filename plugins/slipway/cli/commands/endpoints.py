"""Commands for endpoints."""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

import typer

from slipway.cli.connection import Id, Wait, connect, follow
from slipway.cli.conventions import AsJson, emit
from slipway.cli.display import line
from slipway.cli.tables import (
    describe_targets,
    show_endpoint,
    show_endpoints,
)
from slipway.core.dags import Started

if TYPE_CHECKING:
    from slipway.client import Client

_Name = Annotated[str, typer.Argument(help="An endpoint's name.")]


def _move(client: "Client", name: str, start: Callable[[], Started], wait: bool, as_json: bool) -> None:
    def targets() -> str:
        return next((describe_targets(each) for each in client.endpoints() if each.name == name), "nothing")

    before = targets() if wait else ""
    follow(
        client, start(), wait, as_json, lambda _: line("moved", f"{name}, from {before} to {targets()}", "bold green")
    )


def promote(
    submission_id: Id,
    name: _Name,
    is_open: Annotated[
        bool | None, typer.Option("--open/--closed", help="Whether it needs no key. Default: as it is; closed if new.")
    ] = None,
    canary: Annotated[bool, typer.Option("--canary", help="In steps, and back again if it does worse.")] = False,
    wait: Wait = False,
    as_json: AsJson = False,
) -> None:
    """Point an endpoint to a deployed submission. A new name makes a new endpoint.

    Example: `slipway promote smollm2_v1 chat --wait`
    """
    with connect() as client:
        _move(client, name, lambda: client.promote(submission_id, name, open=is_open, canary=canary), wait, as_json)


def split(
    name: _Name,
    shares: Annotated[list[str], typer.Argument(metavar="ID=WEIGHT...", help="Only the weights' ratios count.")],
    wait: Wait = False,
    as_json: AsJson = False,
) -> None:
    """Divide an endpoint's traffic among deployed submissions.

    Example: `slipway split chat smollm2_v1=90 smollm2_v2=10 --wait`
    """
    found = [re.fullmatch(r"([^=]+)=([0-9]{1,7})%?", each) for each in shares]
    if len(weights := {each[1]: int(each[2]) for each in found if each}) < len(shares):
        raise typer.BadParameter("Write ID=WEIGHT with a whole number, once for each submission.")
    with connect() as client:
        _move(client, name, lambda: client.split(name, weights), wait, as_json)


def rollback(
    name: _Name,
    leaving: Annotated[
        str | None, typer.Option("--from", metavar="ID", help="Do it only if the endpoint still serves this.")
    ] = None,
    wait: Wait = False,
    as_json: AsJson = False,
) -> None:
    """Point an endpoint back to its previous submission, which is redeployed first if it must be.

    Example: `slipway rollback chat --from smollm2_v2 --wait`
    """
    with connect() as client:
        _move(client, name, lambda: client.rollback(name, leaving=leaving), wait, as_json)


def endpoints(
    name: Annotated[str | None, typer.Argument(help="Show only this one, with its history.")] = None,
    as_json: AsJson = False,
) -> None:
    """List the endpoints, with their addresses.

    Example: `slipway endpoints`
    """
    with connect() as client:
        emit(client.endpoint(name) if name else client.endpoints(), as_json, show_endpoint if name else show_endpoints)


def delete_endpoint(name: _Name, wait: Wait = False, as_json: AsJson = False) -> None:
    """Remove an endpoint and its address. Its submission stays deployed.

    Example: `slipway delete-endpoint chat --wait`
    """
    with connect() as client:
        _move(client, name, lambda: client.delete_endpoint(name), wait, as_json)
