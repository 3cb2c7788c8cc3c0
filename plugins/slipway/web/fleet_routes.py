"""The JSON routes for endpoints, replicas, GPU time and comparing models.

Those that start a run make its checks first, so that a refusal comes at once. The run makes them again.
"""

from datetime import UTC, date, datetime
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Body, Response
from fastapi.responses import StreamingResponse

from slipway.core import events
from slipway.core.comparison import ComparisonRequest
from slipway.core.dag_ids import ENDPOINT_DAG, SCALE_DAG
from slipway.core.endpoints import Endpoint, EndpointAction, EndpointDetail
from slipway.core.generation import Integer
from slipway.core.problems import Problem
from slipway.core.report import Started
from slipway.core.submission import EndpointName, SubmissionId
from slipway.core.usage import Period, Usage, as_csv
from slipway.ledger import endpoint_queries, endpoints, scaling
from slipway.ledger import usage as ledger_usage
from slipway.provider.confs import ScaleRequest
from slipway.provider.hooks import PlatformHook
from slipway.web import lookups
from slipway.web.access import Platform, may_trigger
from slipway.web.airflow_api import Airflow, AirflowApi
from slipway.web.comparing import Contest
from slipway.web.parameters import BlankIsNone, ByText, IdempotencyKey
from slipway.web.problems import RefusedError
from slipway.web.threads import in_own_thread

router = APIRouter(prefix="/api", responses={"4XX": {"model": Problem}, "5XX": {"model": Problem}})

_CHANGES_AN_ENDPOINT: dict[str, Any] = {"status_code": 202, "dependencies": [may_trigger(ENDPOINT_DAG)]}
Day = Annotated[date | None, BlankIsNone]


@router.get("/endpoints")
@in_own_thread
def list_endpoints(platform: Platform) -> list[Endpoint]:
    return endpoint_queries.list_endpoints(platform.ledger)


@router.get("/endpoints/{name}")
@in_own_thread
def endpoint(name: str, platform: Platform) -> EndpointDetail:
    return lookups.endpoint(platform, name)


@router.post("/endpoints/{name}/promote", **_CHANGES_AN_ENDPOINT)
@in_own_thread
def promote(
    name: EndpointName,
    submission_id: Annotated[SubmissionId, Body(embed=True)],
    platform: Platform,
    airflow: Airflow,
    idempotency_key: IdempotencyKey = None,
) -> Started:
    """Points the endpoint to a deployed submission. A new name makes a new endpoint."""
    return _change(EndpointAction.PROMOTE, name, submission_id, platform, airflow, idempotency_key)


@router.post("/endpoints/{name}/rollback", **_CHANGES_AN_ENDPOINT)
@in_own_thread
def rollback(
    name: EndpointName, platform: Platform, airflow: Airflow, idempotency_key: IdempotencyKey = None
) -> Started:
    """Points it back to its previous submission, which is redeployed first if it must be."""
    return _change(EndpointAction.ROLLBACK, name, None, platform, airflow, idempotency_key)


@router.delete("/endpoints/{name}", **_CHANGES_AN_ENDPOINT)
@in_own_thread
def delete_endpoint(
    name: EndpointName, platform: Platform, airflow: Airflow, idempotency_key: IdempotencyKey = None
) -> Started:
    return _change(EndpointAction.DELETE, name, None, platform, airflow, idempotency_key)


def _change(
    action: EndpointAction,
    name: str,
    submission_id: str | None,
    platform: PlatformHook,
    airflow: AirflowApi,
    key: str | None,
) -> Started:
    def check() -> None:
        with platform.ledger.reading() as db:
            endpoints.check_request(db, action, name, submission_id, airflow.user_name, platform.settings)

    conf = {"endpoint": name, "action": action, "submission_id": submission_id}
    return airflow.start_once(ENDPOINT_DAG, f"{action}__{name}", key, conf, check)


@router.post("/submissions/{submission_id}/scale", status_code=202, dependencies=[may_trigger(SCALE_DAG)])
@in_own_thread
def scale(
    submission_id: str,
    min_replicas: Annotated[Integer, Body()],
    platform: Platform,
    airflow: Airflow,
    max_replicas: Annotated[Integer | None, Body(description="Left out, it is min_replicas.")] = None,
    idempotency_key: IdempotencyKey = None,
) -> Started:
    row, _ = lookups.submission(platform, submission_id)
    request = ScaleRequest(submission_id=row.id, min_replicas=min_replicas, max_replicas=max_replicas)

    def check() -> None:
        with platform.ledger.reading() as db:
            scaling.check_request(db, row.id, request.replicas, airflow.user_name, platform.settings)

    return airflow.start_once(SCALE_DAG, f"scale__{row.id}", idempotency_key, request.model_dump(), check)


def days_of(since: date | None, until: date | None) -> tuple[date, date]:
    """By default, this month so far."""
    today = datetime.now(UTC).date()
    since = since or min(until or today, today).replace(day=1)
    if until and until < since:
        raise RefusedError(422, f"The period would end on {until}, before it begins on {since}.", "Swap the two.")
    return since, max(since, min(until or today, today))


@router.get("/usage", response_model=list[Usage], responses={200: {"content": {"text/csv": {}}}})
@in_own_thread
def usage(
    platform: Platform,
    since: Day = None,
    until: Day = None,
    period: Period = Period.MONTH,
    developer: ByText = None,
    format: Literal["json", "csv"] = "json",
) -> list[Usage] | Response:
    """GPU time by developer and period, from the start of `since` to the end of `until`, in UTC."""
    rows = ledger_usage.usage(platform.ledger, *days_of(since, until), period, developer)
    if format == "json":
        return rows
    # Without the byte order mark, Excel would misread names that are not ASCII.
    headers = {"Content-Disposition": 'attachment; filename="slipway-usage.csv"'}
    return Response(as_csv(rows).encode("utf-8-sig"), media_type="text/csv", headers=headers)


@router.post("/compare", response_class=StreamingResponse)
async def compare(request: ComparisonRequest, platform: Platform) -> StreamingResponse:
    """As server-sent events: each `round`, and then the `comparison` or a `problem`."""
    contest = await in_own_thread(Contest)(request, platform)
    return StreamingResponse(contest.events(), media_type=events.MEDIA_TYPE, headers={"X-Accel-Buffering": "no"})
