"""The pages for keys and usage."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from slipway.accounts.usage import Period
from slipway.ledger.accounts import keys, usage_queries
from slipway.ledger.tables import now
from slipway.web.access import Platform
from slipway.web.airflow_api import Airflow
from slipway.web.api.usage_routes import UsageFilters
from slipway.web.pages.rendering import page
from slipway.web.pages.viewer import Viewer
from slipway.web.threads import in_own_thread

router = APIRouter(include_in_schema=False)


@router.get("/keys")
@in_own_thread
def key_list(request: Request, platform: Platform, airflow: Airflow) -> Response:
    listed = keys.visible_to(platform.ledger, airflow.user_name, platform.settings)
    viewer, model = Viewer(platform, airflow), request.query_params.get("model", "")
    return page("keys", keys=listed, model=model, gateway=platform.settings.gateway_address, now=now(), viewer=viewer)


@router.get("/usage")
@in_own_thread
def usage(platform: Platform, asked: Annotated[UsageFilters, Query()]) -> Response:
    if is_swapped := bool(asked.since and asked.until and asked.until < asked.since):
        asked = asked.model_copy(update={"since": asked.until, "until": asked.since})
    (since, until), period, developer = asked.days, asked.period, asked.developer
    rows = usage_queries.usage(platform.ledger, since, until, period, developer)
    tokens = usage_queries.tokens(platform.ledger, since, until, period, developer)
    query = {"since": since, "until": until, "period": period, "developer": developer or ""}
    return page(
        "usage",
        rows=rows,
        tokens=tokens,
        is_swapped=is_swapped,
        query=query,
        periods=Period,
        on_cpus=platform.settings.predictor_device == "cpu",
    )
