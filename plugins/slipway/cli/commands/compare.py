"""`slipway compare`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

from slipway.cli.connection import Id, connect
from slipway.cli.conventions import AsJson, emit, read_file
from slipway.cli.display import err
from slipway.cli.tables import (
    show_comparison,
)
from slipway.evaluation.comparison import DEFAULT_CONVERSATIONS, MAX_CONVERSATIONS, Round
from slipway.evaluation.conversation_file import read_conversations

if TYPE_CHECKING:
    pass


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
