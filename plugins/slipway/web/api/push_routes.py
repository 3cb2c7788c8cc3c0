"""The routes for pushes. The files' bytes go straight to S3, and never through here."""

from fastapi import APIRouter

from slipway.core.dags import DEPLOY_DAG
from slipway.ledger.accounts import pushes
from slipway.provider.pushes import advance, delete_unneeded_pushes
from slipway.storage.pushes import Push, PushName, PushRequest, PushState
from slipway.web.access import Platform, audit, may_trigger
from slipway.web.addresses import PREFIX
from slipway.web.airflow_api import Airflow
from slipway.web.threads import in_own_thread

router = APIRouter()
PUSH_PATH = f"{PREFIX}/api/pushes"
MAX_PUSH_REQUEST_BYTES = 8 << 20
"""It has the digests of about 2 TB."""


@router.get("/pushes")
@in_own_thread
def list_pushes(platform: Platform, airflow: Airflow) -> list[Push]:
    """Yours and your teams', newest first. Admins get everyone's."""
    return pushes.visible_to(platform.ledger, airflow.user_name, platform.settings)


@router.post("/pushes", dependencies=[may_trigger(DEPLOY_DAG)])
@in_own_thread
def push(request: PushRequest, platform: Platform, airflow: Airflow) -> PushState:
    """Send the parts that it answers with, and repeat the request until it has a `model_repo`."""
    if (state := advance(platform, request, airflow.user_name)).model_repo:
        audit(airflow.user_name, "push", model_repo=state.model_repo, team=request.team)
    return state


@router.delete("/pushes/{name}", dependencies=[may_trigger(DEPLOY_DAG)])
@in_own_thread
def remove_pushes(name: PushName, platform: Platform, airflow: Airflow) -> list[Push]:
    """Deletes those of that name that no submission needs."""
    removed = pushes.remove(platform.ledger, name, airflow.user_name, platform.settings)
    audit(airflow.user_name, "remove_pushes", model_repos=[each.model_repo for each in removed])
    delete_unneeded_pushes(platform)
    return removed
