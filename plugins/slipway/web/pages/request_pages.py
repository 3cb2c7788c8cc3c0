"""The pages for requests and their kept text."""

from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import RedirectResponse

from slipway.core.errors import RefusalError
from slipway.ledger.evals import suites
from slipway.provider.texts import read_text
from slipway.serving.requests import RecordedRequest, RequestFilters
from slipway.web.access import Platform
from slipway.web.addresses import PREFIX, address
from slipway.web.airflow_api import Airflow
from slipway.web.api import request_routes
from slipway.web.pages.rendering import page
from slipway.web.pages.viewer import Viewer
from slipway.web.threads import in_own_thread

router = APIRouter(include_in_schema=False)


@router.get("/requests")
@in_own_thread
def requests(
    listed: Annotated[list[RecordedRequest], Depends(request_routes.list_requests)], request: Request
) -> Response:
    query = request.query_params
    if given := query.get("id", "").strip(" ./"):
        return RedirectResponse(address(PREFIX, "requests", given), 303)
    has_more = len(listed) == RequestFilters.model_validate(dict(query)).limit
    return page("requests", requests=listed, query=query, has_more=has_more)


@router.get("/requests/{request_id}")
@in_own_thread
def request(found: request_routes.Found, platform: Platform, airflow: Airflow) -> Response:
    viewer, text = Viewer(platform, airflow), None
    with suppress(RefusalError):  # None was kept, or it is another's.
        text, _ = read_text(platform, found.id, viewer.rights)
    own_suites = suites.visible_to(platform.ledger, viewer.name, platform.settings)
    return page("request", request=found, text=text, suites=own_suites, viewer=viewer)
