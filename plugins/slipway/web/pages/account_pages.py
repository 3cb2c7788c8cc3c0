"""The pages for keys, teams, pushes and usage."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from slipway.accounts.usage import Period
from slipway.cluster.hub_tokens import read_token
from slipway.core.errors import SlipwayError
from slipway.ledger.accounts import keys, pushes, teams, usage_queries
from slipway.ledger.accounts.teams import read_rights
from slipway.ledger.tables import now
from slipway.web.access import Platform
from slipway.web.airflow_api import Airflow
from slipway.web.api.account_routes import UsageFilters
from slipway.web.pages.rendering import page
from slipway.web.pages.viewer import Viewer
from slipway.web.threads import in_own_thread, within

router = APIRouter(include_in_schema=False)

_CLUSTER_TIMEOUT_S = 2


@router.get("/keys")
@in_own_thread
def key_list(request: Request, platform: Platform, airflow: Airflow) -> Response:
    listed = keys.visible_to(platform.ledger, airflow.user_name, platform.settings)
    viewer, model = Viewer(platform, airflow), request.query_params.get("model", "")
    shown = {"gateway": platform.settings.gateway_address, "token_status": _token_status(platform, airflow.user_name)}
    return page("keys", 200, keys=listed, model=model, now=now(), viewer=viewer, **shown)


@router.get("/pushes")
@in_own_thread
def push_list(platform: Platform, airflow: Airflow) -> Response:
    listed = pushes.visible_to(platform.ledger, airflow.user_name, platform.settings)
    return page("pushes", pushes=listed, viewer=Viewer(platform, airflow), settings=platform.settings)


def _token_status(platform: Platform, user: str) -> str:
    try:
        is_set = within(_CLUSTER_TIMEOUT_S, lambda: read_token(platform.cluster, user))
    except (SlipwayError, TimeoutError):
        return "The cluster does not say whether you have set a token."
    return "You have set a token." if is_set else "You have set no token."


@router.get("/teams")
@in_own_thread
def team_list(platform: Platform, airflow: Airflow) -> Response:
    return page("teams", teams=teams.list_teams(platform.ledger), viewer=Viewer(platform, airflow))


@router.get("/usage")
@in_own_thread
def usage(platform: Platform, airflow: Airflow, asked: Annotated[UsageFilters, Query()]) -> Response:
    if is_swapped := bool(asked.since and asked.until and asked.until < asked.since):
        asked = asked.model_copy(update={"since": asked.until, "until": asked.since})
    (since, until), period, developer = asked.days, asked.period, asked.developer
    rows = usage_queries.usage(platform.ledger, since, until, period, developer)
    reader = read_rights(platform.ledger, airflow.user_name, platform.settings)
    tokens = usage_queries.tokens(platform.ledger, reader, since, until, period, developer)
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
