"""The pages for submissions and their runs. They are rendered here, and small scripts keep them fresh."""

from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Response
from fastapi.responses import FileResponse, RedirectResponse

from slipway.chat.example import EXAMPLE, preview_prompt
from slipway.chat.formatter import FORMATTERS, preset
from slipway.core.dags import DEPLOY_DAG
from slipway.core.errors import Code, Failure, Owner
from slipway.core.findings import Finding
from slipway.ledger import list_queries
from slipway.ledger.evals import evaluation_queries, suites
from slipway.ledger.runs import run_queries
from slipway.ledger.serving import endpoint_queries
from slipway.ledger.submissions import submission_queries
from slipway.ledger.tables import SubmissionRow
from slipway.provider.hooks import PlatformHook
from slipway.reports.lists import Outcome
from slipway.reports.report import Logs
from slipway.submission.fields import default_of, form_fields, help_for, title_of
from slipway.submission.generation import GenerationParams
from slipway.submission.model import PROFILE_CHOICES
from slipway.submission.status import Action, Status
from slipway.web import lookups
from slipway.web.access import Platform
from slipway.web.addresses import PREFIX, address
from slipway.web.airflow_api import Airflow
from slipway.web.api import actions, logs, submission_routes
from slipway.web.lookups import refresh_health
from slipway.web.pages.form import Filled, fill_form
from slipway.web.pages.rendering import page
from slipway.web.pages.viewer import Viewer
from slipway.web.parameters import ListFilters, TryNumber
from slipway.web.readers import require_may_read
from slipway.web.threads import in_own_thread

router = APIRouter(include_in_schema=False)

_RECENT_REFUSALS = 5
_FILTERS: dict[str, Any] = {"statuses": Status, "codes": Code, "outcomes": Outcome}
_Static = Literal[
    "icon.svg",
    "pages.css",
    "pages.js",
    "api.js",
    "arena.js",
    "chat.js",
    "pictures.js",
    "compare.js",
    "form.js",
    "keys.js",
    "idiomorph.js",
]


@router.get("/")
@in_own_thread
def submissions(filters: ListFilters, platform: Platform) -> Response:
    refresh_health()
    listed, query = list_queries.list_submissions(platform.ledger, filters), filters.as_query()
    is_wanted = query.keys() <= {"developer"}
    refusals = run_queries.recent_refusals(platform.ledger, _RECENT_REFUSALS, filters.developer) if is_wanted else []
    return page("submissions", listed=listed, query=query, refusals=refusals, **_FILTERS)


@router.get("/runs")
@in_own_thread
def runs(filters: ListFilters, platform: Platform) -> Response:
    return page("runs", listed=list_queries.list_runs(platform.ledger, filters), query=filters.as_query(), **_FILTERS)


@router.get("/submissions/{submission_id}")
@in_own_thread
def submission(submission_id: str, platform: Platform, airflow: Airflow) -> Response:
    row, report = lookups.submission(platform, airflow, submission_id)
    if row.should_serve:
        refresh_health(row.id)
        row, report = lookups.submission(platform, airflow, submission_id)
    viewer, offered = Viewer(platform, airflow), actions.offered(row)
    if viewer.requested and viewer.requested.is_under_way:  # The ledger may not know of it yet.
        offered = [each for each in offered if each not in (Action.RETRY, Action.REDEPLOY)]
    if Action.RETRY in offered and airflow.run_state(DEPLOY_DAG, str(report.run_id)) not in ("success", "failed"):
        offered.remove(Action.RETRY)
    with platform.ledger.reading() as db:
        evaluations = evaluation_queries.of_submission(db, row.id, viewer.rights)
    return page(
        "submission",
        evaluations=evaluations,
        suites=suites.visible_to(platform.ledger, viewer.name, platform.settings) if row.should_serve else [],
        report=lookups.with_who_stopped_it(airflow, report),
        row=row,
        viewer=viewer,
        offered=offered,
        activities=logs.activities_of(platform, row),
        endpoints=endpoint_queries.list_endpoints(platform.ledger) if report.service or report.endpoints else [],
        layer_errors=submission_queries.layer_errors(platform.ledger, row.id),
        prompt=None if report.text_withheld else preview_prompt(row.served.formatter),
        example=EXAMPLE,
        replica_limit=platform.settings.replica_limit,
    )


@router.get("/submissions/{submission_id}/logs")
@in_own_thread
def submission_logs(submission_id: str, found: Annotated[Logs, Depends(submission_routes.submission_logs)]) -> Response:
    return page("logs", name=submission_id, back=address(PREFIX, "submissions", submission_id), logs=found.logs)


@router.get("/runs/{run_id}")
@in_own_thread
def run(run_id: str, platform: Platform, airflow: Airflow, number: TryNumber = None) -> Response:
    """A submission's latest deploy run has the submission's page. Any other run, and each try, has its own."""
    report = lookups.run(platform, airflow, run_id, number)
    own = run_queries.run_row(platform.ledger, run_id)
    row = submission_queries.submission_row(platform.ledger, report.submission_id or "")
    if own and row and row.deploy_run == own.id and not (number or own.failure):
        return RedirectResponse(address(PREFIX, "submissions", row.id), 303)
    found = lookups.airflow_run(airflow, run_id) or {}
    return page(
        "run",
        report=report,
        row=None,
        shown=next((each for each in reversed(report.tries) if number in (None, each.number)), None),
        is_under_way=not number and found.get("state") in ("queued", "running"),
        activities=[],
        dag_id=found.get("dag_id"),
        user=found.get("triggering_user_name"),
        viewer=Viewer(platform, airflow),
    )


@router.get("/runs/{run_id}/logs")
@in_own_thread
def run_logs(run_id: str, found: Annotated[Logs, Depends(submission_routes.run_logs)]) -> Response:
    return page("logs", name=run_id, back=address(PREFIX, "runs", run_id), logs=found.logs)


@router.get("/new")
@in_own_thread
def form(platform: Platform, airflow: Airflow, submission: str = "", run: str = "") -> Response:
    """Empty, or filled with what a submission or a refused run asked for."""
    filled, failure, run_id = Filled({}, []), None, run
    if submission:
        row, report = lookups.submission(platform, airflow, submission)
        filled, failure = _refilled(airflow, platform, row), report.failure
        run_id = str(report.run_id)
    elif run:
        report = lookups.run(platform, airflow, run)
        if report.submission_id:
            require_may_read(platform, lookups.submission_row(platform, report.submission_id), airflow.user_name)
        failure = report.failure
        filled = fill_form((airflow.run(DEPLOY_DAG, run) or {}).get("conf"))
    if failure and failure.code is Code.DUPLICATE_SUBMISSION:
        filled.values.pop("submission_id", None)
    return page(
        "form",
        source=submission or run,
        filled=filled,
        failure=failure,
        failed_field=_field_of(platform, run_id, failure),
        fields={
            name: (title_of(name), help_for(name, field), default_of(name, field))
            for name, field in form_fields().items()
        },
        presets={name: preset(name).model_dump() for name in FORMATTERS},
        preset_stop_words=GenerationParams().stopping_words,
        profiles=PROFILE_CHOICES,
        viewer=Viewer(platform, airflow),
    )


def _refilled(airflow: Airflow, platform: PlatformHook, row: SubmissionRow) -> Filled:
    """A second try keeps its endpoint and arena. A variant of a deployed model does not, so it takes no traffic."""
    targets = {name: value for name in ("endpoint", "arena") if (value := getattr(row.asked, name))}
    filled = fill_form(actions.resubmission(airflow, platform, row, {} if row.deployed_at else targets))
    for name, value in targets.items() if row.deployed_at else ():
        message = f"It was {value}. Enter it again under Serving if the new version should go there too."
        filled.left_out.append(Finding(code="left_out", field=name, message=message))
    return filled


def _field_of(platform: PlatformHook, run_id: str, failure: Failure | None) -> str | None:
    row = run_queries.run_row(platform.ledger, run_id) if failure and failure.owner is Owner.SUBMITTER else None
    return row.failure_field if row else None


@router.get("/static/{name}")
@in_own_thread
def static(name: _Static) -> Response:
    return FileResponse(Path(__file__).with_name("static") / name)
