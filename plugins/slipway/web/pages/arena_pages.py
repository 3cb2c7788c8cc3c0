"""The pages for arenas."""

from typing import Annotated

from fastapi import APIRouter, Depends, Response

from slipway.arenas.arena import Arena, ArenaSummary
from slipway.web.access import Platform
from slipway.web.airflow_api import Airflow
from slipway.web.api import arena_routes
from slipway.web.pages.rendering import page
from slipway.web.pages.viewer import Viewer
from slipway.web.threads import in_own_thread

router = APIRouter(include_in_schema=False)


@router.get("/arenas")
@in_own_thread
def arenas(listed: Annotated[list[ArenaSummary], Depends(arena_routes.list_arenas)]) -> Response:
    return page("arenas", arenas=listed)


@router.get("/arenas/{name}")
@in_own_thread
def arena(found: Annotated[Arena, Depends(arena_routes.arena)], platform: Platform, airflow: Airflow) -> Response:
    return page("arena", arena=found, viewer=Viewer(platform, airflow))
