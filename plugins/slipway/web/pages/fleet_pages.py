"""The pages for endpoints, services, keys, usage and comparing models."""

from typing import Annotated

from fastapi import APIRouter, Depends, Request, Response

from slipway.accounts.usage import Period
from slipway.evaluation.comparison import DEFAULT_CONVERSATIONS, MAX_CONVERSATIONS
from slipway.ledger import listing
from slipway.ledger.accounts import keys, usage_queries
from slipway.ledger.submissions import submission_queries
from slipway.ledger.tables import now
from slipway.provider.hooks import PlatformHook
from slipway.reports.lists import Filters, Summary
from slipway.serving.canary import CanaryState
from slipway.serving.endpoints import Endpoint
from slipway.serving.service import RunningService
from slipway.submission.status import Status
from slipway.web import lookups
from slipway.web.access import Platform
from slipway.web.airflow_api import Airflow
from slipway.web.api import serving_routes
from slipway.web.api.usage_routes import Day, days_of
from slipway.web.health import refresh_health
from slipway.web.pages.rendering import page
from slipway.web.pages.viewer import Viewer
from slipway.web.parameters import ByText
from slipway.web.threads import in_own_thread

router = APIRouter(include_in_schema=False)

_CHOICES = 500


def _deployed(platform: PlatformHook) -> tuple[Summary, ...]:
    return listing.list_submissions(
        platform.ledger, Filters.model_construct(status=Status.DEPLOYED, limit=_CHOICES)
    ).submissions


@router.get("/endpoints")
@in_own_thread
def endpoints(
    listed: Annotated[list[Endpoint], Depends(serving_routes.list_endpoints)], platform: Platform, airflow: Airflow
) -> Response:
    return page("endpoints", endpoints=listed, deployed=_deployed(platform), viewer=Viewer(platform, airflow))


@router.get("/endpoints/{name}")
@in_own_thread
def endpoint(name: str, platform: Platform, airflow: Airflow) -> Response:
    refresh_health()
    found = lookups.endpoint(platform, name)
    back_to = found.canary.incumbent if found.canary and found.canary.state is CanaryState.RUNNING else found.previous
    current, previous = (
        submission_queries.submission_row(platform.ledger, each or "") for each in (found.submission_id, back_to)
    )
    viewer = Viewer(platform, airflow)
    return page(
        "endpoint", endpoint=found, current=current, previous=previous, deployed=_deployed(platform), viewer=viewer
    )


@router.get("/services")
@in_own_thread
def services(listed: Annotated[list[RunningService], Depends(serving_routes.list_services)]) -> Response:
    return page("services", services=listed)


@router.get("/keys")
@in_own_thread
def key_list(request: Request, platform: Platform, airflow: Airflow) -> Response:
    listed = keys.visible_to(platform.ledger, airflow.user_name, platform.settings)
    viewer, model = Viewer(platform, airflow), request.query_params.get("model", "")
    return page("keys", keys=listed, model=model, gateway=platform.settings.gateway_address, now=now(), viewer=viewer)


@router.get("/usage")
@in_own_thread
def usage(
    platform: Platform,
    since: Day = None,
    until: Day = None,
    period: Period = Period.MONTH,
    developer: ByText = None,
) -> Response:
    if is_swapped := bool(since and until and until < since):
        since, until = until, since
    since, until = days_of(since, until)
    rows = usage_queries.usage(platform.ledger, since, until, period, developer)
    query = {"since": since, "until": until, "period": period, "developer": developer or ""}
    tokens = usage_queries.tokens(platform.ledger, since, until, period, developer)
    return page(
        "usage",
        rows=rows,
        tokens=tokens,
        is_swapped=is_swapped,
        query=query,
        periods=Period,
        on_cpus=platform.settings.predictor_device == "cpu",
    )


@router.get("/compare")
@in_own_thread
def compare(request: Request, platform: Platform, airflow: Airflow) -> Response:
    counts = {"default_count": DEFAULT_CONVERSATIONS, "max_count": MAX_CONVERSATIONS}
    return page(
        "compare", 200, deployed=_deployed(platform), query=request.query_params, user=airflow.user_name, **counts
    )
