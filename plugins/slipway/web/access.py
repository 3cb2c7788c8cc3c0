"""Who may call what, and the audit log of changes that start no run.

A plugin's routes have no authentication until they are given some. Airflow itself records who starts a run.
"""

from typing import Annotated, Any

from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity
from airflow.api_fastapi.core_api.security import GetUserDep, requires_access_dag
from airflow.models.log import Log
from airflow.utils.session import create_session
from fastapi import Depends, HTTPException, Request
from pydantic_core import to_json

from slipway.core.dags import DEPLOY_DAG, TEARDOWN_DAG
from slipway.core.errors import RefusalError
from slipway.provider.hooks import PlatformHook
from slipway.submission.status import Action
from slipway.web.threads import in_own_thread

CSRF_HEADER = "X-Slipway-Request"
may_read = in_own_thread(requires_access_dag("GET", DagAccessEntity.RUN, DEPLOY_DAG))


async def _platform() -> PlatformHook:
    return PlatformHook()


Platform = Annotated[PlatformHook, Depends(_platform)]


def dag_of(action: Action) -> str:
    return TEARDOWN_DAG if action in (Action.TEARDOWN, Action.DEACTIVATE) else DEPLOY_DAG


def may_act(action: Action, request: Request, user: GetUserDep) -> None:
    require_may_trigger(dag_of(action), request, user)


def may_trigger(dag_id: str) -> Any:
    """A dependency for a route that starts a run of that DAG."""

    def check(request: Request, user: GetUserDep) -> None:
        require_may_trigger(dag_id, request, user)

    return Depends(in_own_thread(check))


def require_may_trigger(dag_id: str, request: Request, user: Any) -> None:
    try:
        requires_access_dag("POST", DagAccessEntity.RUN, dag_id)(request, user)
    except HTTPException:
        message = f"Your Airflow user may not trigger {dag_id}."
        raise RefusalError(403, message, "Ask an Airflow admin for that right.") from None


def bearer_token(request: Request) -> str | None:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    return token.strip() or None if scheme.lower() == "bearer" else None


async def is_not_forged(request: Request) -> None:
    """A browser adds its cookie to any site's request, but lets only our own pages add a header to one."""
    if request.method in ("GET", "HEAD") or bearer_token(request):
        return
    if CSRF_HEADER not in request.headers or request.headers.get("Sec-Fetch-Site", "same-origin") != "same-origin":
        raise HTTPException(
            403, f"With a cookie, a request that changes something must come from this site and carry {CSRF_HEADER}."
        )


def audit(user: str, event: str, **details: object) -> None:
    """Give it no secret."""
    with create_session() as session:
        session.add(Log(event=f"slipway_{event}", owner=user, owner_display_name=user, extra=to_json(details).decode()))
