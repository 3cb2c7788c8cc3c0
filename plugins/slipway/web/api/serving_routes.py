"""The routes for services, endpoints and replicas.

Each makes its run's checks first, so that a refusal comes at once. The run makes them again.
"""

from collections.abc import Callable
from typing import Annotated, Any

from fastapi import APIRouter, Body, Depends

from slipway.core.dags import ENDPOINT_DAG, SCALE_DAG, Started
from slipway.ledger.serving import endpoint_queries, endpoints, fleet_queries, services
from slipway.ledger.tables import now
from slipway.serving.endpoints import Endpoint, EndpointAction, EndpointDetail, EndpointRequest, SuiteNames, Weights
from slipway.serving.service import RunningService, ScaleRequest
from slipway.submission.generation import Integer
from slipway.submission.model import EndpointName, Share, SubmissionId, SuiteName
from slipway.web import lookups
from slipway.web.access import Platform, may_trigger
from slipway.web.airflow_api import Airflow
from slipway.web.lookups import refresh_health
from slipway.web.parameters import IdempotencyKey
from slipway.web.threads import in_own_thread

router = APIRouter()

_CHANGES_AN_ENDPOINT: dict[str, Any] = {"status_code": 202, "dependencies": [may_trigger(ENDPOINT_DAG)]}


async def _changer(
    platform: Platform, airflow: Airflow, idempotency_key: IdempotencyKey = None
) -> Callable[..., Started]:
    def change(**fields: object) -> Started:
        request = EndpointRequest.read(fields)

        def check() -> None:
            with platform.ledger.reading() as db:
                endpoints.check_request(db, request, airflow.user_name, now(), platform.settings)

        name = f"{request.action}__{request.endpoint}"
        return airflow.start_once(ENDPOINT_DAG, name, idempotency_key, request.as_conf(), check)

    return change


_Change = Annotated[Callable[..., Started], Depends(_changer)]
_Skipped = Annotated[SuiteNames, Body(description="Suites that it need not pass this once. The history records it.")]


@router.get("/services")
@in_own_thread
def list_services(platform: Platform) -> list[RunningService]:
    """Who shares each, what sleeps, and the GPU time that this has saved."""
    refresh_health()
    return fleet_queries.running_services(platform.ledger)


@router.get("/endpoints")
@in_own_thread
def list_endpoints(platform: Platform) -> list[Endpoint]:
    refresh_health()
    return endpoint_queries.list_endpoints(platform.ledger)


@router.get("/endpoints/{name}")
@in_own_thread
def endpoint(name: str, platform: Platform) -> EndpointDetail:
    refresh_health()
    return lookups.endpoint(platform, name)


@router.post("/endpoints/{name}/promote", **_CHANGES_AN_ENDPOINT)
@in_own_thread
def promote(
    name: EndpointName,
    submission_id: Annotated[SubmissionId, Body()],
    change: _Change,
    open: Annotated[bool | None, Body(description="Whether it needs no key. Left out, it stays as it is.")] = None,
    canary: Annotated[bool, Body(description="In steps, and only if it does no worse than the incumbent.")] = False,
    skip_evals: _Skipped = (),
) -> Started:
    """Points the endpoint to a deployed submission. A new name makes a new endpoint."""
    action = EndpointAction.CANARY if canary else EndpointAction.PROMOTE
    return change(endpoint=name, action=action, submission_id=submission_id, open=open, skip_evals=skip_evals)


@router.post("/endpoints/{name}/split", **_CHANGES_AN_ENDPOINT)
@in_own_thread
def split(
    name: EndpointName, weights: Annotated[Weights, Body()], change: _Change, skip_evals: _Skipped = ()
) -> Started:
    """Divides its traffic among deployed submissions."""
    return change(endpoint=name, action=EndpointAction.SPLIT, weights=weights, skip_evals=skip_evals)


@router.post("/endpoints/{name}/rollback", **_CHANGES_AN_ENDPOINT)
@in_own_thread
def rollback(
    name: EndpointName,
    change: _Change,
    leaving: Annotated[
        SubmissionId | None, Body(embed=True, description="Refused unless it still serves this.")
    ] = None,
) -> Started:
    """Points it back to its previous submission, which is redeployed first if it must be."""
    return change(endpoint=name, action=EndpointAction.ROLLBACK, leaving=leaving)


@router.post("/endpoints/{name}/access", **_CHANGES_AN_ENDPOINT)
@in_own_thread
def set_access(name: EndpointName, open: Annotated[bool, Body(embed=True)], change: _Change) -> Started:
    """Changes only whether its callers need a key."""
    return change(endpoint=name, action=EndpointAction.OPEN if open else EndpointAction.CLOSE)


@router.post("/endpoints/{name}/evals/{suite}", **_CHANGES_AN_ENDPOINT)
@in_own_thread
def require_suite(
    name: EndpointName,
    suite: SuiteName,
    change: _Change,
    min_score: Annotated[Share | None, Body()] = None,
    max_drop: Annotated[Share | None, Body()] = None,
) -> Started:
    """From now on, a submission must pass that suite to get there."""
    rule = {"suite": suite, "min_score": min_score, "max_drop": max_drop}
    return change(endpoint=name, action=EndpointAction.REQUIRE_EVALS, evals=[rule])


@router.delete("/endpoints/{name}/evals/{suite}", **_CHANGES_AN_ENDPOINT)
@in_own_thread
def drop_suite(name: EndpointName, suite: SuiteName, change: _Change) -> Started:
    return change(endpoint=name, action=EndpointAction.DROP_EVALS, evals=[suite])


@router.delete("/endpoints/{name}", **_CHANGES_AN_ENDPOINT)
@in_own_thread
def delete_endpoint(name: EndpointName, change: _Change) -> Started:
    return change(endpoint=name, action=EndpointAction.DELETE)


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
    row = lookups.submission_row(platform, submission_id)
    request = ScaleRequest(submission_id=row.id, min_replicas=min_replicas, max_replicas=max_replicas)

    def check() -> None:
        with platform.ledger.reading() as db:
            services.check_request(db, row.id, request.replicas, airflow.user_name, platform.settings)

    return airflow.start_once(SCALE_DAG, f"scale__{row.id}", idempotency_key, request.model_dump(), check)
