"""The pages for what is deployed: endpoints, services, arenas and comparing models."""

from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Request, Response

from slipway.arenas.arena import Arena, ArenaSummary, may_vote
from slipway.core.text import parse_duration
from slipway.evaluation.comparison import DEFAULT_CONVERSATIONS, MAX_CONVERSATIONS
from slipway.ledger import list_queries
from slipway.ledger.evals import evaluation_queries, suites
from slipway.ledger.serving import requests
from slipway.ledger.submissions import submission_queries
from slipway.provider.hooks import PlatformHook
from slipway.reports.lists import Filters, Summary
from slipway.serving.canary import CanaryState
from slipway.serving.endpoints import Endpoint
from slipway.serving.service import RunningService
from slipway.submission.status import Status
from slipway.web import lookups
from slipway.web.access import Platform
from slipway.web.airflow_api import Airflow
from slipway.web.api import arena_routes, serving_routes
from slipway.web.lookups import refresh_health
from slipway.web.pages.rendering import page
from slipway.web.pages.viewer import Viewer
from slipway.web.threads import in_own_thread

router = APIRouter(include_in_schema=False)
_CHOICES = 500


def _deployed(platform: PlatformHook) -> tuple[Summary, ...]:
    return list_queries.list_submissions(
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
def endpoint(name: str, platform: Platform, airflow: Airflow, since: Literal["1h", "1d", "7d"] = "1h") -> Response:
    refresh_health()
    found = lookups.endpoint(platform, name)
    back_to = found.canary.incumbent if found.canary and found.canary.state is CanaryState.RUNNING else found.previous
    current, previous = (
        submission_queries.submission_row(platform.ledger, each or "") for each in (found.submission_id, back_to)
    )
    viewer, span = Viewer(platform, airflow), parse_duration(since)
    return page(
        "endpoint",
        since=since,
        span=span,
        traffic=requests.traffic(platform.ledger, name, span) if viewer.rights.owns(found.owner) else None,
        endpoint=found,
        current=current,
        previous=previous,
        deployed=_deployed(platform),
        viewer=viewer,
        versions=evaluation_queries.of_endpoint(platform.ledger, name),
        suites=suites.visible_to(platform.ledger, viewer.name, platform.settings),
    )


@router.get("/services")
@in_own_thread
def services(listed: Annotated[list[RunningService], Depends(serving_routes.list_services)]) -> Response:
    return page("services", services=listed)


@router.get("/compare")
@in_own_thread
def compare(request: Request, platform: Platform, airflow: Airflow) -> Response:
    counts = {"default_count": DEFAULT_CONVERSATIONS, "max_count": MAX_CONVERSATIONS}
    return page(
        "compare", 200, deployed=_deployed(platform), query=request.query_params, user=airflow.user_name, **counts
    )


@router.get("/arenas")
@in_own_thread
def arenas(listed: Annotated[list[ArenaSummary], Depends(arena_routes.list_arenas)]) -> Response:
    return page("arenas", arenas=listed)


@router.get("/arenas/{name}")
@in_own_thread
def arena(found: Annotated[Arena, Depends(arena_routes.arena)], platform: Platform, airflow: Airflow) -> Response:
    viewer = Viewer(platform, airflow)
    return page("arena", arena=found, viewer=viewer, may_vote=may_vote(viewer.rights, found.owner, found.rules))
