"""`slipway apply`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from slipway.cli.connection import connect
from slipway.cli.conventions import AsJson, confirm, emit
from slipway.cli.display import err, line, push_progress
from slipway.cli.submission_files import Fleet, conclude_all, validate_all, with_conflicts
from slipway.cli.tables import show_changes
from slipway.core.text import printable
from slipway.submission.intake.repo_names import REPO_FIELDS
from slipway.submission.intake.validate import Validation
from slipway.submission.model import Policy

if TYPE_CHECKING:
    from slipway.client import Client
    from slipway.client.declared import ApplyStep, Entry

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
    force: Annotated[
        bool, typer.Option("--force", help="Also undo a rollback, a failed canary or an arena's winner.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Make the fleet match its files, and wait until it does. Each model is known by its `model_name`.

    Example: `slipway apply examples/fleet.yaml --dry-run`
    """
    from slipway.client.applier import Applier, not_done

    found = with_conflicts(validate_all(path, _ANY_LIMITS))
    with connect() as client:
        first_look = client.applied()
        entries = _entries(client, found, as_json)
        applier = Applier(client, entries, first_look, prune=prune, force=force, on_step=_show_step)
        refusals = {each.name: each.refusal for each in entries if each.refusal}
        if dry_run or refusals:
            changes = applier.plan()
            if not dry_run:
                failure, idle = not_done("started", refusals), ("unchanged", "held", "failed")
                changes = [each if each.action in idle else each.failed(failure) for each in changes]
        else:
            applier.begin()
            show_changes(changes := applier.plan(), err)
            if (count := sum(each.action == "remove" for each in changes)) and not yes:
                confirm(f"Remove these {count}?")
            changes = applier.carry_out(changes)
    emit(changes, as_json, show_changes if dry_run else lambda _: None)
    for each in changes:
        if each.failure:
            err.print(printable(f"{each.name}: {each.failure}"), style="bold red")
        elif each.held_by:
            remedy = "Change its entry, or give --force."
            err.print(
                printable(f"{each.name} is held: the {each.held_by} on its endpoint stands. {remedy}"), style="yellow"
            )
    if not (dry_run or as_json or any(each.action in ("held", "failed") for each in changes)):
        line("done", "The fleet is as its files say.", "bold green")
    raise typer.Exit(max((each.failure.owner.exit_code for each in changes if each.failure), default=0))


def _show_step(step: ApplyStep) -> None:
    err.print(printable(f"  {step.verb} {step.target}"))


def _entries(client: Client, found: dict[str, Validation], as_json: bool) -> list[Entry]:
    """It ends the command unless the platform accepts every one, and can read its repos."""
    from slipway.client.declared import Entry

    entries, refused = [], {place: each for place, each in found.items() if not each.ok}
    for place, given in ((place, each.submission) for place, each in found.items() if each.submission):
        with push_progress() as on_progress:  # Even for a dry run, since only the platform can check a push.
            pushed = client.with_pushes(given, on_progress)
        asked = given.model_copy(update={name: pushed[name] for name in REPO_FIELDS if pushed[name]})
        checked = client.preflight(asked)
        if checked.replicas and len(checked.errors) == bool(checked.refusal):  # A lack of rights is part of the plan.
            entries.append(Entry.of(asked, checked.commits, checked.replicas)._replace(refusal=checked.refusal))
        else:
            refused[place] = checked
    if refused:
        conclude_all(refused, as_json)
    return entries
