"""`slipway logs`."""

from __future__ import annotations

import re
import time
from collections import Counter
from typing import Annotated

import typer

from slipway.cli.connection import IdOrRun, by_id_or_run, connect
from slipway.cli.conventions import AsJson, print_json
from slipway.cli.display import out
from slipway.core.text import printable
from slipway.submission.status import Status


def logs(
    name: IdOrRun,
    task: Annotated[str | None, typer.Option(help="Only this task's.")] = None,
    keep_on: Annotated[bool, typer.Option("--follow", "-f", help="Go on until its run has ended.")] = False,
    as_json: AsJson = False,
) -> None:
    """Print the logs of a submission's run and its pods.

    Example: `slipway logs smollm2_v1 --task quantize`
    """
    shown: dict[str, Counter[str]] = {}
    with connect() as client:
        while True:
            is_last = not keep_on or by_id_or_run(name, client.report, client.run_report).status is not Status.PENDING
            found = by_id_or_run(name, client.submission_logs, client.run_logs)
            by_name = {log.name: log.lines for log in found if task in (None, re.split(r"[\[ ]", log.name)[0])}
            if not as_json:
                _print_new_lines(by_name, shown)
            if is_last:
                break
            time.sleep(2)
    if as_json:
        print_json(by_name)


def _print_new_lines(by_name: dict[str, tuple[str, ...]], shown: dict[str, Counter[str]]) -> None:
    """A long log loses its first lines, so their places do not tell what is new."""
    for heading, lines in by_name.items():
        before, seen, new = shown.get(heading, Counter()), Counter[str](), []
        for text in lines:
            seen[text] += 1
            new += [text] if seen[text] > before[text] else []
        shown[heading] = before | seen
        if new:
            out.print(f"\n{printable(heading)}", style="bold")
            out.print(printable("\n".join(new)))
