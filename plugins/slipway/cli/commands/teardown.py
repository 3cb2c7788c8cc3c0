"""`slipway deactivate` and `slipway teardown`: of one submission, or of all that match some filters."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated, Any

import typer

from slipway.cli.commands.submissions import ACTION_HELP
from slipway.cli.connection import Wait, connect, follow
from slipway.cli.conventions import AsJson, confirm, emit
from slipway.cli.display import err, line
from slipway.cli.tables import show_submissions
from slipway.core.dags import Started
from slipway.core.errors import Failure, Owner, SlipwayError
from slipway.core.frozen import Frozen
from slipway.core.text import parse_duration
from slipway.reports.lists import Summary
from slipway.submission.status import Action, Status

if TYPE_CHECKING:
    from slipway.client import Client

_BY_DEFAULT = {
    Action.DEACTIVATE: [Status.DEPLOYED],
    Action.TEARDOWN: [Status.PENDING, Status.DEPLOYED, Status.FAILED, Status.INACTIVE],
}


class Ending(Frozen):
    submission_id: str
    run: Started | None = None
    """None in a dry run, or if the request was refused."""
    ok: bool = True
    failure: Failure | None = None


def ending_command(action: Action) -> Callable[..., None]:
    def command(
        submission_id: Annotated[str | None, typer.Argument(metavar="[ID]", help="Or give filters.")] = None,
        developer: Annotated[str | None, typer.Option(help="All of this developer's.")] = None,
        older_than: Annotated[str | None, typer.Option(metavar="AGE", help="All older than, say, 12h or 7d.")] = None,
        status: Annotated[Status | None, typer.Option(help="All with this status.")] = None,
        dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show what the filters match.")] = False,
        yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
        force: Annotated[bool, typer.Option("--force", help="Even if an endpoint points to it.")] = False,
        wait: Wait = False,
        as_json: AsJson = False,
    ) -> None:
        if developer is not None and not developer.strip():  # An unset variable must not match everyone.
            raise typer.BadParameter("It is empty.", param_hint="--developer")
        before = None if older_than is None else _ago(older_than)
        if bool(submission_id) == bool(developer or before or status) or (submission_id and dry_run):
            raise typer.BadParameter("Give an ID, or else any of --developer, --older-than, --status and --dry-run.")
        with connect() as client:
            if submission_id:
                follow(client, client.act(submission_id, action, force=force), wait, as_json)
                return
            statuses = [status] if status else _BY_DEFAULT[action]
            chosen = _choose(_matching(client, statuses, developer=developer, before=before), force)
            endings = [Ending(submission_id=row.submission_id) for row in chosen]
            if endings and not dry_run:
                if not yes:
                    confirm(f"{action.capitalize()} these {len(endings)}?")
                endings = [_start(client, each, action, force) for each in endings]
                endings = [_await(client, each) for each in endings] if wait else endings
        emit(endings, as_json, lambda _: None if dry_run else _show(endings, wait))
        owners = [each.failure.owner if each.failure else Owner.PLATFORM for each in endings if not each.ok]
        raise typer.Exit(max((owner.exit_code for owner in owners), default=0))

    command.__name__ = str(action)
    command.__doc__ = (
        f"{ACTION_HELP[action]}\n\nWith filters it shows all that match, and asks first.\n\n"
        f"Example: `slipway {action} --developer ada --older-than 30d`"
    )
    return command


def _ago(age: str) -> datetime:
    try:
        return datetime.now(UTC) - parse_duration(age)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--older-than") from None


def _matching(client: Client, statuses: list[Status], **filters: Any) -> Iterator[Summary]:
    for status in statuses:
        page = client.submissions(status=status, limit=200, **filters)
        yield from page.submissions
        while page.next_cursor:
            page = client.submissions(status=status, limit=200, cursor=page.next_cursor, **filters)
            yield from page.submissions


def _choose(matching: Iterator[Summary], force: bool) -> list[Summary]:
    rows = {row.submission_id: row for row in matching}.values()  # One may change its status between two pages.
    chosen = [row for row in rows if force or not row.endpoints]
    show_submissions(chosen, err)
    if kept := [row.submission_id for row in rows if row.endpoints and not force]:
        err.print(f"Left alone, since endpoints point to them: {', '.join(kept)}")
    return chosen


def _start(client: Client, ending: Ending, action: Action, force: bool) -> Ending:
    try:
        return ending.model_copy(update={"run": client.act(ending.submission_id, action, force=force)})
    except SlipwayError as error:
        return ending.model_copy(update={"ok": False, "failure": error.at(action)})


def _await(client: Client, ending: Ending) -> Ending:
    if not ending.run:
        return ending
    succeeded, report = client.wait(ending.run)
    return ending.model_copy(update={"ok": succeeded, "failure": None if succeeded else report.failure})


def _show(endings: list[Ending], waited: bool) -> None:
    for each in endings:
        if each.ok:
            line("done" if waited else "started", each.submission_id, "green")
        else:
            line("failed", f"{each.submission_id}: {each.failure or 'its run failed'}", "bold red")
