"""The routes for a user's Hub token. They start no run, since a run's conf and logs would keep it."""

from fastapi import APIRouter

from slipway.accounts.sources import HubToken, NewHubToken
from slipway.cluster import hub_tokens
from slipway.core.dags import DEPLOY_DAG
from slipway.hub.account import account_of
from slipway.web.access import Platform, may_trigger
from slipway.web.airflow_api import Airflow
from slipway.web.problems import RefusedError
from slipway.web.threads import in_own_thread

router = APIRouter()


@router.get("/hub-token")
@in_own_thread
def hub_token(platform: Platform, airflow: Airflow) -> HubToken:
    """Whether you have one, and what the Hub says of it."""
    token = hub_tokens.read_token(platform.cluster, airflow.user_name)
    account = account_of(token, platform.settings.hub_endpoint) if token else None
    return HubToken(is_set=bool(token), works=account is not None, account=account or None)


@router.post("/hub-token", dependencies=[may_trigger(DEPLOY_DAG)])
@in_own_thread
def set_hub_token(new: NewHubToken, platform: Platform, airflow: Airflow) -> HubToken:
    """Your private and gated repos are read with it. It is never shown again."""
    if (account := account_of(new.token, platform.settings.hub_endpoint)) is None:
        raise RefusedError(422, "The Hub refuses this token, so nothing was changed.", "Make one that may read.")
    hub_tokens.write_token(platform.cluster, airflow.user_name, new.token)
    return HubToken(is_set=True, works=True, account=account or None)


@router.delete("/hub-token")
@in_own_thread
def remove_hub_token(platform: Platform, airflow: Airflow) -> HubToken:
    hub_tokens.write_token(platform.cluster, airflow.user_name, None)
    return HubToken(is_set=False)
