"""Commands for endpoints, replicas, GPU time and comparing models."""

import sys
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer
from rich.text import Text

from slipway.accounts.usage import Period, as_csv
from slipway.cli.connection import Id, Wait, connect, follow
from slipway.cli.conventions import AsJson, emit, read_file
from slipway.cli.display import err
from slipway.cli.tables import show_comparison, show_endpoint, show_endpoints, show_usage
from slipway.evaluation.comparison import DEFAULT_CONVERSATIONS, MAX_CONVERSATIONS, Round
from slipway.evaluation.conversation_file import read_conversations

_Name = Annotated[str, typer.Argument(help="An endpoint's name.")]
_DAY = ["%Y-%m-%d"]


def promote(submission_id: Id, name: _Name, wait: Wait = False, as_json: AsJson = False) -> None:
    """Point an endpoint to a deployed submission. A new name makes a new endpoint.

    Example: `slipway promote smollm2_v1 chat --wait`
    """
    with connect() as client:
        follow(client, client.promote(submission_id, name), wait, as_json)


def rollback(name: _Name, wait: Wait = False, as_json: AsJson = False) -> None:
    """Point an endpoint back to its previous submission, which is redeployed first if it must be.

    Example: `slipway rollback chat --wait`
    """
    with connect() as client:
        follow(client, client.rollback(name), wait, as_json)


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
        follow(client, client.delete_endpoint(name), wait, as_json)


def scale(
    submission_id: Id,
    replicas: Annotated[int, typer.Argument(min=1, help="Replicas that always run.")],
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
    csv: Annotated[bool, typer.Option("--csv", help="Print CSV, for a spreadsheet.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show GPU time by developer, failed runs included.

    Example: `slipway usage --since 2026-01-01 --period week --csv`
    """
    if csv and as_json:
        raise typer.BadParameter("Choose this or --json.", param_hint="--csv")
    first, last = (day.date() if day else None for day in (since, until))
    with connect() as client:
        rows = client.usage(since=first, until=last, period=period, developer=developer)
    if csv:
        sys.stdout.write(as_csv(rows))
    else:
        emit(rows, as_json, show_usage)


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
    """Have two deployed models answer the same conversations, and one reward model score them.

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
