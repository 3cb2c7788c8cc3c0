"""Commands that submit models, and show their reports and logs."""

from __future__ import annotations

import re
import time
from collections import Counter
from collections.abc import Callable
from typing import Annotated

import typer

from slipway.cli.connection import Id, IdOrRun, Wait, by_id_or_run, connect, follow, follow_all
from slipway.cli.conventions import AsJson, emit, print_json
from slipway.cli.display import line, out, push_progress, show_report
from slipway.cli.submission_files import read_argument, with_folders
from slipway.cli.tables import show_page, show_runs
from slipway.core.errors import Code
from slipway.core.text import printable
from slipway.reports.lists import Outcome
from slipway.submission.intake.repo_names import REPO_FIELDS
from slipway.submission.status import Action, Status

ACTION_HELP = {
    Action.RETRY: "Repeat a failed submission's run. Builds that are kept are reused.",
    Action.REDEPLOY: "Serve an inactive or ended submission again, with the same id and commits.",
    Action.DEACTIVATE: "Delete a submission's service, and keep its builds.",
    Action.TEARDOWN: "Delete a submission's service and builds, cancelling its run if one is running.",
}


_Changes = Annotated[list[str] | None, typer.Option("--set", metavar="FIELD=VALUE", help="A field to change.")]
_Labels = Annotated[
    list[str] | None, typer.Option("--label", metavar="NAME=VALUE", help="Such as its commit or its training run.")
]


def submit(
    file: Annotated[str, typer.Argument(help="JSON, YAML or a copied record; - for stdin; or just a folder or repo.")],
    changes: _Changes = None,
    labels: _Labels = None,
    wait: Wait = False,
    run_id: Annotated[str | None, typer.Option(help="Makes it safe to repeat: one id submits once.")] = None,
    as_json: AsJson = False,
) -> None:
    """Trigger a run through Airflow's REST API. A folder is pushed first.

    Example: `slipway submit examples/smollm2.yaml --wait`
    """
    record = read_argument(file)
    record |= with_folders(_assignments(changes, "--set"))
    if labels:
        record["labels"] = (own if isinstance(own := record.get("labels"), dict) else {}) | _assignments(
            labels, "--label"
        )
    with connect() as client:
        with push_progress() as on_progress:
            record = client.with_pushes(record, on_progress)
        follow(client, client.submit(record, run_id=run_id), wait, as_json)


def status(
    name: IdOrRun,
    number: Annotated[
        int | None, typer.Option("--try", min=1, help="As it was when that try of its run ended.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show a submission's report.

    Example: `slipway status smollm2_v1 --json`
    """
    with connect() as client:
        report = by_id_or_run(name, client.report, client.run_report)
        emit(client.run_report(str(report.run_id), number) if number else report, as_json, show_report)
        if report.status is Status.PENDING and report.submission_id and not (number or as_json):
            for activity in client.activities(report.submission_id):
                line("now", activity, "blue")


def list_command(name: str, help_text: str) -> Callable[..., None]:
    def command(
        status: Annotated[Status | None, typer.Option(help="Only those with this status.")] = None,
        outcome: Annotated[Outcome | None, typer.Option(help="How the run ended, whatever the status is now.")] = None,
        developer: Annotated[str | None, typer.Option(help="Only this developer's.")] = None,
        code: Annotated[Code | None, typer.Option(metavar="CODE", help="A failure code.")] = None,
        search: Annotated[str | None, typer.Option(help="Part of an id, a name, a repo or a developer.")] = None,
        label: Annotated[str | None, typer.Option(metavar="NAME[=VALUE]", help="Only those with this label.")] = None,
        cursor: Annotated[int | None, typer.Option(help="Where the last page ended.")] = None,
        limit: Annotated[int, typer.Option(min=1, max=200, help="The most to show.")] = 50,
        as_json: AsJson = False,
    ) -> None:
        filters = {"status": status, "outcome": outcome, "developer": developer, "code": code, "search": search}
        with connect() as client:
            fetch, show = (client.runs, show_runs) if name == "runs" else (client.submissions, show_page)
            emit(fetch(cursor=cursor, limit=limit, label=label, **filters), as_json, show)

    command.__name__ = name
    command.__doc__ = f"{help_text}\n\nExample: `slipway {name} --developer ada --outcome failed`"
    return command


def cancel(name: IdOrRun, wait: Wait = False, as_json: AsJson = False) -> None:
    """Stop a deploy run, even one that has no submission yet, and remove what it has made.

    Example: `slipway cancel smollm2_v1 --wait`
    """
    with connect() as client:
        run_id = str(by_id_or_run(name, client.report, client.run_report).run_id)
        follow(client, client.cancel(run_id), wait, as_json)


def resubmit(
    submission_id: Id,
    changes: _Changes = None,
    labels: _Labels = None,
    swept: Annotated[
        list[str] | None,
        typer.Option("--sweep", metavar="FIELD=A,B", help="Make a variant for each value, on one shared service."),
    ] = None,
    arena: Annotated[str | None, typer.Option(help="The arena to join.")] = None,
    wait: Wait = False,
    as_json: AsJson = False,
) -> None:
    """Submit a new version of a submission, with changed fields if given.

    It is promoted only with `--set endpoint=NAME`.

    Example: `slipway resubmit smollm2_v1 --sweep temperature=0.7,1,1.3 --arena tuning --wait`
    """
    from slipway.client.sweeps import sweep

    fields = with_folders(_assignments(changes, "--set")) | ({"arena": arena} if arena else {})
    fields |= {"labels": _assignments(labels, "--label")} if labels else {}
    values = {
        name: list(dict.fromkeys(filter(None, map(str.strip, text.split(",")))))
        for name, text in _assignments(swept, "--sweep").items()
    }
    if not all(values.values()):
        raise typer.BadParameter("Give each field some values.", param_hint="--sweep")
    with connect() as client:
        if fields.keys() & set(REPO_FIELDS):
            original = client.report(submission_id).submission
            with push_progress() as on_progress:
                fields = client.with_pushes(fields, on_progress, team=original.team if original else None)
        if values:
            follow_all(client, sweep(client, submission_id, values, fields), wait, as_json)
        else:
            follow(client, client.act(submission_id, Action.RESUBMIT, fields), wait, as_json)


def _assignments(given: list[str] | None, option: str) -> dict[str, str]:
    if any("=" not in each for each in given or ()):
        raise typer.BadParameter("Write FIELD=VALUE.", param_hint=option)
    return dict(
        each.removeprefix("generation_params.").removeprefix("formatter.").split("=", 1) for each in given or ()
    )


def action_command(action: Action) -> Callable[..., None]:
    def command(submission_id: Id, wait: Wait = False, as_json: AsJson = False) -> None:
        with connect() as client:
            follow(client, client.act(submission_id, action), wait, as_json)

    command.__name__ = str(action)
    command.__doc__ = f"{ACTION_HELP[action]}\n\nExample: `slipway {action} smollm2_v1 --wait`"
    return command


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
