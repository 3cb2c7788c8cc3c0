"""`slipway compare`."""

from pathlib import Path
from typing import Annotated

import typer
from rich.text import Text

from slipway.cli.connection import Id, connect
from slipway.cli.conventions import AsJson, emit, read_file
from slipway.cli.display import err
from slipway.cli.tables import show_comparison
from slipway.evaluation.comparison import DEFAULT_CONVERSATIONS, MAX_CONVERSATIONS, Round
from slipway.evaluation.suites.cases import MAX_SUITE_BYTES
from slipway.evaluation.suites.reader import read_conversations


def compare(
    a: Id,
    b: Id,
    file: Annotated[
        Path | None,
        typer.Option(exists=True, dir_okay=False, allow_dash=True, help="Your conversations, as for a suite."),
    ] = None,
    count: Annotated[
        int | None,
        typer.Option(
            min=1, max=MAX_CONVERSATIONS, help=f"Default: {DEFAULT_CONVERSATIONS}, or as many of --file as it can."
        ),
    ] = None,
    judge: Annotated[str | None, typer.Option(help="The deployed submission whose reward model scores.")] = None,
    as_json: AsJson = False,
) -> None:
    """Have two deployed models answer the same conversations, and a reward model score them if there is one.

    Example: `slipway compare smollm2_v1 smollm2_v2`
    """
    most = count or MAX_CONVERSATIONS
    conversations = read_conversations(read_file(file, MAX_SUITE_BYTES), file.name, most) if file else []
    if len(conversations) == MAX_CONVERSATIONS:
        err.print(f"It takes the first {MAX_CONVERSATIONS}. For more, use `slipway eval`.")
    count = count or DEFAULT_CONVERSATIONS
    rounds: list[Round] = []
    with connect() as client, err.status("comparing") as spinner:

        def count_round(done: Round) -> None:
            rounds.append(done)
            spinner.update(Text(f"{len(rounds)} of {len(conversations) or count} conversations"))

        comparison = client.compare(a, b, conversations, count=count, judge=judge, on_round=count_round)
    emit(comparison, as_json, show_comparison)
