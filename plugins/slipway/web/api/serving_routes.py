"""The routes for endpoints and replicas.

Each makes its run's checks first, so that a refusal comes at once. The run makes them again.
"""

from typing import Annotated, Any

from fastapi import APIRouter, Body

from slipway.core.dags import ENDPOINT_DAG, SCALE_DAG, Started
from slipway.ledger.serving import endpoints, services, serving_queries
from slipway.provider.hooks import PlatformHook
from slipway.serving.endpoints import Endpoint, EndpointAction, EndpointDetail
from slipway.serving.replicas import ScaleRequest
from slipway.submission.generation import Integer
from slipway.submission.model import EndpointName, SubmissionId
from slipway.web import lookups
from slipway.web.access import Platform, may_trigger
from slipway.web.airflow_api import Airflow, AirflowApi
from slipway.web.health import refresh_health
from slipway.web.parameters import IdempotencyKey
from slipway.web.threads import in_own_thread

router = APIRouter()

_CHANGES_AN_ENDPOINT: dict[str, Any] = {"status_code": 202, "dependencies": [may_trigger(ENDPOINT_DAG)]}


@router.get("/endpoints")
@in_own_thread
def list_endpoints(platform: Platform) -> list[Endpoint]:
    refresh_health()
    return serving_queries.list_endpoints(platform.ledger)


@router.get("/endpoints/{name}")
@in_own_thread
def endpoint(name: str, platform: Platform) -> EndpointDetail:
    refresh_health()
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
            services.check_request(db, row.id, request.replicas, airflow.user_name, platform.settings)

    return airflow.start_once(SCALE_DAG, f"scale__{row.id}", idempotency_key, request.model_dump(), check)
