"""The JSON routes for submissions and their runs."""

from typing import Annotated, Any

from fastapi import APIRouter, Body, Depends, Query
from pydantic import AwareDatetime

from slipway.core.dags import DEPLOY_DAG, TEARDOWN_DAG, Started
from slipway.core.errors import RefusalError
from slipway.ledger import applies, list_queries
from slipway.ledger.accounts.teams import read_rights
from slipway.reports.applied import Applied, Scope
from slipway.reports.lists import Page, RunPage
from slipway.reports.previews import Previewed
from slipway.reports.report import Logs, Report
from slipway.submission.model import Submission, TeamName
from slipway.submission.status import Action
from slipway.web import lookups
from slipway.web.access import Platform, may_act, may_trigger
from slipway.web.airflow_api import Airflow
from slipway.web.api import actions, logs
from slipway.web.api.preflight import check_fields, check_names, check_repos
from slipway.web.lookups import refresh_health, with_fresh_health
from slipway.web.parameters import IdempotencyKey, ListFilters, RawBody, TryNumber
from slipway.web.readers import require_may_read
from slipway.web.threads import in_own_thread

router = APIRouter()

_TAKES_A_SUBMISSION = {"requestBody": {"content": {"application/json": {"schema": {"type": "object"}}}}}


@router.get("/submissions")
@in_own_thread
def list_submissions(filters: ListFilters, platform: Platform) -> Page:
    """Newest first. Pass `next_cursor` as `cursor` for the next page."""
    refresh_health()
    return list_queries.list_submissions(platform.ledger, filters)


@router.get("/applied")
@in_own_thread
def applied(
    platform: Platform,
    airflow: Airflow,
    apply: Annotated[int, Query(ge=0, lt=2**63, description="The number of the `apply` that asks.")] = 0,
    team: Annotated[tuple[TeamName, ...], Query(description="For admins: further teams.")] = (),
) -> Applied:
    """What `slipway apply` has made for you and your teams."""
    return applies.applied_by(platform.ledger, airflow.user_name, platform.settings, apply, team)


@router.post("/applied", status_code=201, dependencies=[may_trigger(DEPLOY_DAG)])
@in_own_thread
def begin_apply(
    scope: Scope, requested_at: Annotated[AwareDatetime, Body()], platform: Platform, airflow: Airflow
) -> int:
    """Gives an `apply` its number, and stops any earlier one of the same models."""
    return applies.begin(platform.ledger, airflow.user_name, scope, requested_at, platform.settings)


@router.get("/runs")
@in_own_thread
def list_runs(filters: ListFilters, platform: Platform) -> RunPage:
    """Deploy runs, newest first, with those that were refused before they had a submission id."""
    return list_queries.list_runs(platform.ledger, filters)


@router.post("/submissions", status_code=202, dependencies=[may_trigger(DEPLOY_DAG)])
@in_own_thread
def submit(
    conf: Annotated[dict[str, Any], Body()],
    platform: Platform,
    airflow: Airflow,
    idempotency_key: IdempotencyKey = None,
) -> Started:
    """Starts a deploy run, unless the submission's fields are wrong."""
    return actions.submit(airflow, platform, "submit", idempotency_key, conf)


@router.get("/submissions/{submission_id}")
@in_own_thread
def submission_report(submission_id: str, platform: Platform, airflow: Airflow) -> Report:
    report = with_fresh_health(lambda: lookups.submission(platform, airflow, submission_id)[1])
    return lookups.with_who_stopped_it(airflow, report)


@router.get("/submissions/{submission_id}/logs")
@in_own_thread
def submission_logs(submission_id: str, platform: Platform, airflow: Airflow) -> Logs:
    """Those of its deploy run's tasks, in order, and then those of the pods that it still has."""
    row, report = lookups.submission(platform, airflow, submission_id)
    require_may_read(platform, row, airflow.user_name)
    return logs.with_pods(logs.of_run(airflow, DEPLOY_DAG, str(report.run_id)), platform, row, airflow.user_name)


@router.get("/submissions/{submission_id}/activities")
@in_own_thread
def submission_activities(submission_id: str, platform: Platform) -> list[str]:
    """What its pods are doing or waiting for, while it is pending."""
    return logs.activities_of(platform, lookups.submission_row(platform, submission_id))


@router.get("/runs/{run_id}")
@in_own_thread
def run_report(run_id: str, platform: Platform, airflow: Airflow, number: TryNumber = None) -> Report:
    """For a caller that knows only its run. A refused run has a report too."""
    return with_fresh_health(lambda: lookups.run(platform, airflow, run_id, number))


@router.get("/runs/{run_id}/logs")
@in_own_thread
def run_logs(run_id: str, platform: Platform, airflow: Airflow) -> Logs:
    if submission_id := lookups.run(platform, airflow, run_id).submission_id:
        require_may_read(platform, lookups.submission_row(platform, submission_id), airflow.user_name)
    found = lookups.airflow_run(airflow, run_id)
    return logs.of_run(airflow, found["dag_id"] if found else DEPLOY_DAG, run_id)


@router.post("/runs/{run_id}/cancel", status_code=202, dependencies=[may_trigger(TEARDOWN_DAG)])
@in_own_thread
def cancel(run_id: str, platform: Platform, airflow: Airflow, idempotency_key: IdempotencyKey = None) -> Started:
    """Stops a deploy run, even one that has no submission id yet, and removes what it has made."""
    return actions.cancel(airflow, platform, run_id, idempotency_key)


@router.get("/schema")
@in_own_thread
def submission_schema() -> dict[str, Any]:
    """The JSON Schema of a submission as reports give it. Input may also use presets and top-level parameters."""
    return Submission.model_json_schema()


@router.post("/validate", openapi_extra=_TAKES_A_SUBMISSION)
@in_own_thread
def validate(body: RawBody, platform: Platform, airflow: Airflow) -> Previewed:
    """Checks a submission, as JSON or YAML, and shows a sample conversation in its templates."""
    return check_names(check_fields(body, platform), platform, airflow.user_name)


@router.post("/preflight", openapi_extra=_TAKES_A_SUBMISSION)
async def preflight(body: RawBody, platform: Platform, airflow: Airflow) -> Previewed:
    """As `validate`, and checks the repos' listings and headers as a run would."""
    return await check_repos(await in_own_thread(check_fields)(body, platform), platform, airflow.user_name)


@router.post("/submissions/{submission_id}/{action}", status_code=202, dependencies=[Depends(in_own_thread(may_act))])
@in_own_thread
def act(
    submission_id: str,
    action: Action,
    platform: Platform,
    airflow: Airflow,
    changes: Annotated[dict[str, Any] | None, Body(description="For resubmit: the fields to change.")] = None,
    idempotency_key: IdempotencyKey = None,
    force: Annotated[bool, Query(description="End it even if an endpoint points to it.")] = False,
) -> Started:
    """Starts the run that does it. A request that is repeated with its key starts no second run."""
    row, report = lookups.submission(platform, airflow, submission_id)
    if action is Action.RESUBMIT:
        return actions.resubmit(airflow, platform, row, idempotency_key, changes or {})
    read_rights(platform.ledger, airflow.user_name, platform.settings).require_may_manage(row.id, row.owner)
    if changes:
        raise RefusalError(422, f"{action} takes no changes.", "Resubmit to change a submission.")
    if action is Action.RETRY:
        return actions.retry(airflow, row, report)
    if action is Action.REDEPLOY:
        return actions.redeploy(airflow, row, idempotency_key)
    return actions.end(airflow, platform, row, action, idempotency_key, force=force)
