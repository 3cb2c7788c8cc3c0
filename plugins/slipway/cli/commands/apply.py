"""`slipway apply`, and the files of several submissions that it and `validate` take."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from slipway.cli.connection import connect
from slipway.cli.conventions import AsJson, confirm, emit, print_json, read_file
from slipway.cli.display import err, line, out, show_validation
from slipway.cli.tables import show_changes
from slipway.core.errors import Code, SlipwayError
from slipway.core.findings import Finding
from slipway.core.text import printable
from slipway.submission.intake.parse import parse_file
from slipway.submission.intake.validate import Validation, validate
from slipway.submission.model import Policy

if TYPE_CHECKING:
    from slipway.client import Client
    from slipway.client.declared import Entry

Fleet = Annotated[
    Path,
    typer.Argument(
        exists=True, allow_dash=True, help="A file of one or more submissions, or a folder of such; - for stdin."
    ),
]
_SUFFIXES = (".yaml", ".yml", ".json")
# The platform says what its limits are.
_ANY_LIMITS = Policy(
    max_input_tokens=2**31, max_output_tokens=2**31, max_best_of=2**31, max_latency_s=2**31, replica_limit=2**31
)


def validate_all(path: Path, policy: Policy) -> dict[str, Validation]:
    """By where each stands."""
    return dict(each for file in _files(path) for each in _validate_file(file, policy))


def with_conflicts(found: dict[str, Validation]) -> dict[str, Validation]:
    from slipway.client.declared import conflicts

    sound, checked = {place: each.submission for place, each in found.items() if each.submission}, found.copy()
    for number, finding in conflicts(list(sound.values())):
        before = checked[place := list(sound)[number]]
        checked[place] = Validation(errors=(*before.errors, finding), warnings=before.warnings)
    return checked


def conclude_all(found: dict[str, Validation], as_json: bool) -> NoReturn:
    if as_json:
        print_json({"ok": all(each.ok for each in found.values()), "submissions": found})
    for place, each in {} if as_json else found.items():
        out.print(printable(place), style="bold")
        show_validation(each)
    raise typer.Exit(
        max((Code(error.code).owner.exit_code for each in found.values() for error in each.errors), default=0)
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


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    shown = (each for each in path.rglob("*") if not any(part[0] == "." for part in each.relative_to(path).parts))
    if not (files := sorted(each for each in shown if each.suffix.lower() in _SUFFIXES and each.is_file())):
        raise SlipwayError(
            Code.INVALID_SUBMISSION, f"{path} has no YAML or JSON file.", "Check that it is the right folder."
        )
    return files


def _validate_file(file: Path, policy: Policy) -> Iterator[tuple[str, Validation]]:
    try:
        parsed = parse_file(read_file(file))
    except SlipwayError as error:
        yield str(file), Validation(errors=(Finding.of(error),))
        return
    is_several = isinstance(parsed, list) and parsed
    for number, record in enumerate(parsed if isinstance(parsed, list) and is_several else [parsed], start=1):
        yield f"{file}, number {number}" if is_several else str(file), validate(record, policy)
