"""`slipway apply`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from slipway.cli.connection import connect
from slipway.cli.conventions import AsJson, confirm, emit
from slipway.cli.display import err, line
from slipway.cli.submission_files import Fleet, conclude_all, validate_all, with_conflicts
from slipway.cli.tables import show_changes
from slipway.core.text import printable
from slipway.submission.intake.validate import Validation
from slipway.submission.model import Policy

if TYPE_CHECKING:
    from slipway.client import Client
    from slipway.client.declared import Entry
# The platform says what its limits are.
_ANY_LIMITS = Policy(
    max_input_tokens=2**31, max_output_tokens=2**31, max_best_of=2**31, max_latency_s=2**31, replica_limit=2**31
)


def apply(
    path: Fleet,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show the plan.")] = False,
    prune: Annotated[
        bool, typer.Option("--prune", help="Also end what apply made for you, and no file names.")
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask before pruning.")] = False,
    as_json: AsJson = False,
) -> None:
    """Make the fleet match its files, and wait until it does. Each model is known by its `model_name`.

    Example: `slipway apply examples/fleet.yaml --dry-run`
    """
    from slipway.client.applying import Applying

    found = with_conflicts(validate_all(path, _ANY_LIMITS))
    with connect() as client:
        entries = _entries(client, found, as_json)
        applying = Applying(client, entries, lambda step: err.print(printable(f"  {step.verb} {step.target}")))
        if not dry_run:
            applying.await_earlier()
        changes = applying.plan(prune=prune)
        if not dry_run:
            show_changes(changes, err)
            if (count := sum(each.action == "remove" for each in changes)) and not yes:
                confirm(f"Remove these {count}?")
            changes = applying.carry_out(changes)
    emit(changes, as_json, show_changes if dry_run else lambda _: None)
    for name, failure in applying.failures.items():
        err.print(printable(f"{name}: {failure}"), style="bold red")
    if not (dry_run or as_json or applying.failures):
        line("done", "The fleet is as its files say.", "bold green")
    raise typer.Exit(max((failure.owner.exit_code for failure in applying.failures.values()), default=0))


def _entries(client: Client, found: dict[str, Validation], as_json: bool) -> list[Entry]:
    """It ends the command unless the platform accepts every one, and can read its repos."""
    from slipway.client.declared import Entry

    entries, refused = [], {place: each for place, each in found.items() if not each.ok}
    for place, asked in ((place, each.submission) for place, each in found.items() if each.submission):
        if (checked := client.preflight(asked)).ok and checked.replicas:
            entries.append(Entry.of(asked, checked.commits, checked.replicas))
        else:
            refused[place] = checked
    if refused:
        conclude_all(refused, as_json)
    return entries
