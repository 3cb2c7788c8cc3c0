"""The JSON routes for submissions and their runs."""

from typing import Annotated, Any

from fastapi import APIRouter, Body, Depends, Query

from slipway.accounts.rights import require_may_manage
from slipway.core.dags import DEPLOY_DAG, TEARDOWN_DAG, Started
from slipway.ledger import applied_queries, listing
from slipway.reports.applied import Applied
from slipway.reports.lists import Page, RunPage
from slipway.reports.logs import Logs
from slipway.reports.previews import Previewed
from slipway.reports.report import Report
from slipway.submission.model import Submission
from slipway.submission.status import Action
from slipway.web import lookups
from slipway.web.access import Platform, may_act, may_trigger
from slipway.web.airflow_api import Airflow
from slipway.web.api import actions, logs
from slipway.web.api.preflight import check_fields, check_repos
from slipway.web.health import refresh_health, with_fresh_health
from slipway.web.parameters import IdempotencyKey, ListFilters, RawBody, TryNumber
from slipway.web.problems import RefusedError
from slipway.web.threads import in_own_thread

router = APIRouter()

_TAKES_A_SUBMISSION = {"requestBody": {"content": {"application/json": {"schema": {"type": "object"}}}}}


@router.get("/submissions")
@in_own_thread
def list_submissions(filters: ListFilters, platform: Platform) -> Page:
    """Newest first. Pass `next_cursor` as `cursor` for the next page."""
    refresh_health()
    return listing.list_submissions(platform.ledger, filters)


@router.get("/applied")
@in_own_thread
def applied(platform: Platform, airflow: Airflow) -> Applied:
    """What `slipway apply` has made for you."""
    return applied_queries.applied_by(platform.ledger, airflow.user_name)


@router.get("/runs")
@in_own_thread
def list_runs(filters: ListFilters, platform: Platform) -> RunPage:
    """Deploy runs, newest first, with those that were refused before they had a submission id."""
    return listing.list_runs(platform.ledger, filters)


@router.post("/submissions", status_code=202, dependencies=[may_trigger(DEPLOY_DAG)])
@in_own_thread
def submit(
    conf: Annotated[dict[str, Any], Body()],
    platform: Platform,
    airflow: Airflow,
    idempotency_key: IdempotencyKey = None,
) -> Started:
    """Starts a deploy run, unless the submission's fields are wrong."""
    return actions.submit(airflow, "submit", idempotency_key, conf, platform.settings)


@router.get("/submissions/{submission_id}")
@in_own_thread
def submission_report(submission_id: str, platform: Platform, airflow: Airflow) -> Report:
    report = with_fresh_health(lambda: lookups.submission(platform, submission_id)[1])
    return lookups.with_who_stopped_it(airflow, report)


@router.get("/submissions/{submission_id}/logs")
@in_own_thread
def submission_logs(submission_id: str, platform: Platform, airflow: Airflow) -> Logs:
    """Those of its deploy run's tasks, in order, and then those of the pods that it still has."""
    row, report = lookups.submission(platform, submission_id)
    return logs.with_pods(logs.of_run(airflow, DEPLOY_DAG, str(report.run_id)), platform, row.id)


@router.get("/runs/{run_id}")
@in_own_thread
def run_report(run_id: str, platform: Platform, airflow: Airflow, number: TryNumber = None) -> Report:
    """For a caller that knows only its run. A refused run has a report too."""
    return with_fresh_health(lambda: lookups.run(platform, airflow, run_id, number))


@router.get("/runs/{run_id}/logs")
@in_own_thread
def run_logs(run_id: str, platform: Platform, airflow: Airflow) -> Logs:
    lookups.run(platform, airflow, run_id)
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
def validate(body: RawBody, platform: Platform) -> Previewed:
    """Checks a submission, as JSON or YAML, and shows a sample conversation in its templates."""
    return check_fields(body, platform)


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
    row, report = lookups.submission(platform, submission_id)
    if action is Action.RESUBMIT:
        return actions.resubmit(airflow, row, idempotency_key, changes or {}, platform.settings)
    require_may_manage(airflow.user_name, row, platform.settings)
    if changes:
        raise RefusedError(422, f"{action} takes no changes.", "Resubmit to change a submission.")
    if action is Action.RETRY:
        return actions.retry(airflow, row, report)
    if action is Action.REDEPLOY:
        return actions.redeploy(airflow, row, idempotency_key)
    return actions.end(airflow, platform, row, action, idempotency_key, force=force)
