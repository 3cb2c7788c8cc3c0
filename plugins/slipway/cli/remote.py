"""Commands that talk to Airflow."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

import typer

from slipway.cli.chatting import ChatSession
from slipway.cli.conventions import AsJson, File, emit, exit_for, print_json, read_file
from slipway.cli.display import err, out, progress, show_page, show_report
from slipway.cli.environment import adopt_sandbox
from slipway.core.dag_ids import DEPLOY_DAG
from slipway.core.errors import Code, Owner, SlipwayError
from slipway.core.findings import refusal
from slipway.core.protocol import Conversation
from slipway.core.report import Action, Report, Started, Status
from slipway.core.submission import Policy
from slipway.core.text import printable
from slipway.intake.parse import parse_file
from slipway.intake.validate import validate
from slipway.settings import ClientSettings

if TYPE_CHECKING:
    from slipway.client import Client

Id = Annotated[str, typer.Argument(metavar="ID", help="A submission's id.")]
IdOrRun = Annotated[str, typer.Argument(metavar="ID", help="A submission's id, or a run's.")]
Wait = Annotated[bool, typer.Option("--wait", help="Follow the run to its end, and print the report.")]

_ACTIONS = {
    Action.RETRY: "Repeat a failed submission's run. Builds that are kept are reused.",
    Action.REDEPLOY: "Serve an inactive or ended submission again, with the same id and commits.",
    Action.DEACTIVATE: "Delete a submission's service, and keep its builds.",
    Action.TEARDOWN: "Delete a submission's service and builds, cancelling its run if one is running.",
}


def _connect() -> Client:
    from slipway.client import Client

    adopt_sandbox()
    settings = ClientSettings.load()
    if not settings.airflow_url:
        remedy = "Run `slipway up`, or set SLIPWAY_AIRFLOW_URL, SLIPWAY_AIRFLOW_USERNAME and SLIPWAY_AIRFLOW_PASSWORD."
        raise SlipwayError(Code.INTERNAL_ERROR, "No sandbox is running, and no Airflow is named.", remedy)
    password, token = (each and each.get_secret_value() for each in (settings.airflow_password, settings.airflow_token))
    return Client(settings.airflow_url, settings.airflow_username, password or None, token=token or None)


def _follow(client: Client, run: Started, wait: bool, as_json: bool) -> None:
    if not wait:
        emit(run, as_json, lambda _: out.print(f"Started. Follow it with: slipway status {run.run_id}"))
        return
    err.print(f"Following the run {run.run_id}")
    with progress() as on_progress:
        succeeded, report = client.wait(run, on_progress=on_progress if run.dag_id == DEPLOY_DAG else None)
    emit(report, as_json, show_report)
    if not succeeded and not report.failure:
        raise typer.Exit(Owner.PLATFORM.exit_code)
    exit_for(None if succeeded else report.failure)


def _report(client: Client, name: str) -> Report:
    try:
        return client.report(name)
    except SlipwayError as missing:
        if missing.code is not Code.INVALID_SUBMISSION:
            raise
        try:
            return client.run_report(name)
        except SlipwayError:
            raise missing from None


def submit(
    file: File,
    wait: Wait = False,
    run_id: Annotated[str | None, typer.Option(help="Makes it safe to repeat: one id submits once.")] = None,
    as_json: AsJson = False,
) -> None:
    """Trigger a run through Airflow's REST API.

    Example: `slipway submit examples/smollm2.yaml --wait`
    """
    record, warnings = parse_file(read_file(file))
    for warning in warnings:  # Only the command sees the file's bytes, so the report cannot have these.
        err.print(f"warning: {warning}")
    if not isinstance(record, dict):
        raise refusal(validate(record, Policy()).errors)
    with _connect() as client:
        _follow(client, client.submit(record, run_id=run_id), wait, as_json)


def status(name: IdOrRun, as_json: AsJson = False) -> None:
    """Show a submission's report.

    Example: `slipway status smollm2_v1 --json`
    """
    with _connect() as client:
        emit(_report(client, name), as_json, show_report)


def list_(
    status: Status | None = None,
    developer: str | None = None,
    code: Annotated[Code | None, typer.Option(metavar="CODE", help="A failure code.")] = None,
    search: Annotated[str | None, typer.Option(help="Part of an id, a name, a repo or a developer.")] = None,
    cursor: Annotated[int | None, typer.Option(help="Where the last page ended.")] = None,
    limit: Annotated[int, typer.Option(min=1, max=200)] = 50,
    as_json: AsJson = False,
) -> None:
    """List submissions, newest first.

    Example: `slipway list --status deployed`
    """
    with _connect() as client:
        page = client.submissions(
            status=status, developer=developer, code=code, search=search, cursor=cursor, limit=limit
        )
    emit(page, as_json, show_page)


def logs(
    name: IdOrRun, task: Annotated[str | None, typer.Option(help="Only this task's.")] = None, as_json: AsJson = False
) -> None:
    """Print the logs of a submission's run.

    Example: `slipway logs smollm2_v1 --task quantize`
    """
    with _connect() as client:
        by_task = dict(client.logs(Started(dag_id=DEPLOY_DAG, run_id=str(_report(client, name).run_id)), task))
    if as_json:
        print_json(by_task)
        return
    for heading, lines in by_task.items():
        out.print(f"\n{printable(heading)}", style="bold")
        out.print(printable("\n".join(lines)))


def chat(
    submission_id: Id,
    text: Annotated[str | None, typer.Argument(help="What the user says. Without it, the chat is interactive.")] = None,
    bot_name: str = "Bot",
    user_name: str = "User",
    memory: Annotated[str, typer.Option(help="The bot's persona.")] = "A friendly, curious companion.",
    prompt: Annotated[str, typer.Option(help="The scene.")] = "They are having a chat.",
    candidates: Annotated[bool, typer.Option("--candidates", help="Show every candidate with its score.")] = False,
    as_json: AsJson = False,
) -> None:
    """Say something to a deployed model, or have a whole chat with it.

    An interactive chat streams one candidate. With `--candidates` or `--json` it waits for the best of all.

    Example: `slipway chat smollm2_v1 "What should I cook tonight?"`
    """
    persona = Conversation.model_construct(memory=memory, prompt=prompt, bot_name=bot_name, user_name=user_name)
    with _connect() as client:
        session = ChatSession(client, submission_id, persona, candidates=candidates, as_json=as_json)
        if text is None:
            session.interact()
        else:
            session.say(text)


def resubmit(
    submission_id: Id,
    changes: Annotated[
        list[str] | None, typer.Option("--set", metavar="FIELD=VALUE", help="A field to change.")
    ] = None,
    wait: Wait = False,
    as_json: AsJson = False,
) -> None:
    """Submit a new version of a submission, with changed fields if given.

    Example: `slipway resubmit smollm2_v1 --set best_of=2 --set profile=fp8 --wait`
    """
    if any("=" not in change for change in changes or ()):
        raise typer.BadParameter("Write FIELD=VALUE.", param_hint="--set")
    fields = dict(
        change.removeprefix("generation_params.").removeprefix("formatter.").split("=", 1) for change in changes or ()
    )
    with _connect() as client:
        _follow(client, client.act(submission_id, Action.RESUBMIT, fields), wait, as_json)


def action_command(action: Action) -> Callable[..., None]:
    def command(submission_id: Id, wait: Wait = False, as_json: AsJson = False) -> None:
        with _connect() as client:
            _follow(client, client.act(submission_id, action), wait, as_json)

    command.__name__ = str(action)
    command.__doc__ = f"{_ACTIONS[action]}\n\nExample: `slipway {action} smollm2_v1 --wait`"
    return command
