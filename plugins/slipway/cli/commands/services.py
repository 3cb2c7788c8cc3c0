"""Commands for services and their replicas."""

from typing import TYPE_CHECKING, Annotated

import typer

from slipway.cli.connection import Id, Wait, connect, follow
from slipway.cli.conventions import AsJson, emit
from slipway.cli.tables import (
    show_services,
)

if TYPE_CHECKING:
    pass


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
