"""The routes for keys. They start no run, since a run's conf and logs would keep the key."""

from fastapi import APIRouter

from slipway.accounts.keys import Key, KeyName, KeyRequest, NewKey
from slipway.core.dags import DEPLOY_DAG
from slipway.ledger.accounts import keys
from slipway.web.access import Platform, may_trigger
from slipway.web.airflow_api import Airflow
from slipway.web.parameters import ByText
from slipway.web.threads import in_own_thread

router = APIRouter()


@router.get("/keys")
@in_own_thread
def list_keys(platform: Platform, airflow: Airflow) -> list[Key]:
    """Yours. Admins get everyone's."""
    return keys.visible_to(platform.ledger, airflow.user_name, platform.settings)


@router.post("/keys", status_code=201, dependencies=[may_trigger(DEPLOY_DAG)])
@in_own_thread
def create_key(request: KeyRequest, platform: Platform, airflow: Airflow) -> NewKey:
    """The key is in this answer and nowhere else."""
    return keys.create(platform.ledger, airflow.user_name, request, platform.settings)


@router.delete("/keys/{name}")
@in_own_thread
def revoke_key(name: KeyName, platform: Platform, airflow: Airflow, owner: ByText = None) -> Key:
    """It stops working within seconds. An admin may name another `owner`."""
    return keys.revoke(platform.ledger, airflow.user_name, owner or airflow.user_name, name, platform.settings)
