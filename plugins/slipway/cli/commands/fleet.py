"""Commands for endpoints, replicas, GPU time and comparing models."""

import re
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

from slipway.accounts.usage import Period, as_csv, tokens_as_csv
from slipway.cli.connection import Id, Wait, connect, follow
from slipway.cli.conventions import AsJson, emit, read_file
from slipway.cli.display import err, line
from slipway.cli.tables import (
    describe_targets,
    show_comparison,
    show_endpoint,
    show_endpoints,
    show_services,
    show_token_usage,
    show_usage,
)
from slipway.core.dags import Started
from slipway.evaluation.comparison import DEFAULT_CONVERSATIONS, MAX_CONVERSATIONS, Round
from slipway.evaluation.conversation_file import read_conversations

if TYPE_CHECKING:
    from slipway.client import Client

_Name = Annotated[str, typer.Argument(help="An endpoint's name.")]
_DAY = ["%Y-%m-%d"]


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


def services(as_json: AsJson = False) -> None:
    """List the services: who shares each, what sleeps, and the GPU time that this has saved.

    Example: `slipway services`
    """
    with connect() as client:
        emit(client.services(), as_json, show_services)


def delete_endpoint(name: _Name, wait: Wait = False, as_json: AsJson = False) -> None:
    """Remove an endpoint and its address. Its submission stays deployed.

    Example: `slipway delete-endpoint chat --wait`
    """
    with connect() as client:
        _move(client, name, lambda: client.delete_endpoint(name), wait, as_json)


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


def usage(
    since: Annotated[datetime | None, typer.Option(formats=_DAY, help="The first day. Default: the month's.")] = None,
    until: Annotated[datetime | None, typer.Option(formats=_DAY, help="The last day. Default: today.")] = None,
    period: Annotated[Period, typer.Option(help="What each row adds up, in UTC.")] = Period.MONTH,
    developer: Annotated[str | None, typer.Option(help="Only this developer's.")] = None,
    tokens: Annotated[bool, typer.Option("--tokens", help="Requests and tokens by key and model.")] = False,
    csv: Annotated[bool, typer.Option("--csv", help="Print CSV, for a spreadsheet.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show GPU time by developer, failed runs included. Or tokens by key.

    Example: `slipway usage --since 2026-01-01 --period week --csv`
    """
    if csv and as_json:
        raise typer.BadParameter("Choose this or --json.", param_hint="--csv")
    first, last = (day.date() if day else None for day in (since, until))
    with connect() as client:
        if tokens:
            counts = client.token_usage(since=first, until=last, period=period, developer=developer)
            emit(counts, as_json, (lambda _: print(tokens_as_csv(counts), end="")) if csv else show_token_usage)
        else:
            rows = client.usage(since=first, until=last, period=period, developer=developer)
            emit(rows, as_json, (lambda _: print(as_csv(rows), end="")) if csv else show_usage)


def compare(
    a: Id,
    b: Id,
    file: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, allow_dash=True, help="Your conversations, as JSON.")
    ] = None,
    count: Annotated[
        int, typer.Option(min=1, max=MAX_CONVERSATIONS, help="Conversations to use.")
    ] = DEFAULT_CONVERSATIONS,
    judge: Annotated[str | None, typer.Option(help="The deployed submission whose reward model scores.")] = None,
    as_json: AsJson = False,
) -> None:
    """Have two deployed models answer the same conversations, and a reward model score them if there is one.

    Example: `slipway compare smollm2_v1 smollm2_v2`
    """
    conversations = read_conversations(read_file(file)) if file else []
    rounds: list[Round] = []
    with connect() as client, err.status("comparing") as spinner:

        def count_round(done: Round) -> None:
            rounds.append(done)
            spinner.update(Text(f"{len(rounds)} of {len(conversations) or count} conversations"))

        comparison = client.compare(a, b, conversations, count=count, judge=judge, on_round=count_round)
    emit(comparison, as_json, show_comparison)
