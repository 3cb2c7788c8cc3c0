"""Commands for what is serving: services, their replicas, and endpoints."""

import re
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from slipway.cli.connection import Id, Wait, connect, follow
from slipway.cli.conventions import AsJson, emit
from slipway.cli.display import line
from slipway.cli.tables import (
    describe_targets,
    show_endpoint,
    show_endpoints,
    show_services,
)
from slipway.core.dags import Started

if TYPE_CHECKING:
    from slipway.client import Client

_Name = Annotated[str, typer.Argument(help="An endpoint's name.")]
_Skipped = Annotated[
    list[str] | None,
    typer.Option(
        "--skip-eval", metavar="SUITE", help="It need not pass this suite, this once. The history records it."
    ),
]


def services(as_json: AsJson = False) -> None:
    """List the services: who shares each, what sleeps, and the GPU time that this has saved.

    Example: `slipway services`
    """
    with connect() as client:
        emit(client.services(), as_json, show_services)


def scale(
    submission_id: Id,
    replicas: Annotated[int, typer.Argument(min=0, help="Replicas that always run. With 0 it sleeps when idle.")],
    most: Annotated[int | None, typer.Option("--max", min=1, help="Let it scale up to this many under load.")] = None,
    wait: Wait = False,
    as_json: AsJson = False,
) -> None:
    """Set a deployed submission's replicas.

    Example: `slipway scale smollm2_v1 2 --max 4 --wait`
    """
    with connect() as client:
        follow(client, client.scale(submission_id, replicas, most), wait, as_json)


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
    skipped: _Skipped = None,
    wait: Wait = False,
    as_json: AsJson = False,
) -> None:
    """Point an endpoint to a deployed submission. A new name makes a new endpoint.

    Example: `slipway promote smollm2_v1 chat --wait`
    """
    with connect() as client:
        start = partial(client.promote, submission_id, name, open=is_open, canary=canary, skip_evals=skipped or ())
        _move(client, name, start, wait, as_json)


def split(
    name: _Name,
    shares: Annotated[list[str], typer.Argument(metavar="ID=WEIGHT...", help="Only the weights' ratios count.")],
    skipped: _Skipped = None,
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
        _move(client, name, lambda: client.split(name, weights, skip_evals=skipped or ()), wait, as_json)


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


def access(
    name: _Name,
    is_open: Annotated[bool, typer.Option("--open/--closed", help="Whether it needs no key.")],
    wait: Wait = False,
    as_json: AsJson = False,
) -> None:
    """Open an endpoint to callers without a key, or close it. Its traffic stays where it is.

    Example: `slipway access chat --closed --wait`
    """
    with connect() as client:
        done = f"{name} {'needs no key' if is_open else 'needs a key'}"
        follow(client, client.set_access(name, open=is_open), wait, as_json, lambda _: line("done", done, "bold green"))


def delete_endpoint(name: _Name, wait: Wait = False, as_json: AsJson = False) -> None:
    """Remove an endpoint and its address. Its submission stays deployed.

    Example: `slipway delete-endpoint chat --wait`
    """
    with connect() as client:
        _move(client, name, lambda: client.delete_endpoint(name), wait, as_json)
