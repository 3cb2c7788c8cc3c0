"""Airflow's own REST API, called inside this process as the caller. So its permissions and audit log apply."""

import hashlib
import uuid
from collections.abc import Callable
from typing import Annotated, Any
from urllib.parse import quote, urlencode

import httpx
from airflow.api_fastapi.auth.managers.base_auth_manager import COOKIE_NAME_JWT_TOKEN
from airflow.api_fastapi.auth.managers.models.base_user import BaseUser
from airflow.api_fastapi.core_api.security import GetUserDep
from anyio import from_thread
from fastapi import Depends, Request

from slipway.core.dags import Started
from slipway.core.errors import Code, RefusalError, SlipwayError
from slipway.core.text import shorten
from slipway.web.access import bearer_token, require_may_trigger
from slipway.web.addresses import address

_MARKING_EVENTS = ("patch_dag_run", "patch_task_instance")


class AirflowApi:
    """For routes that run `in_own_thread`. On one of Airflow's threads, forty callers would deadlock the server."""

    def __init__(self, request: Request, user: BaseUser) -> None:
        self.request, self._user = request, user
        self.user_name = user.get_name()
        self._token = bearer_token(request) or request.cookies.get(COOKIE_NAME_JWT_TOKEN)

    def may_trigger(self, dag_id: str) -> bool:
        try:
            require_may_trigger(dag_id, self.request, self._user)
        except RefusalError:
            return False
        return True

    def run_state(self, dag_id: str, run_id: str) -> str | None:
        run = self.run(dag_id, run_id)
        return run["state"] if run else None

    def run(self, dag_id: str, run_id: str) -> dict[str, Any] | None:
        answer = self._call("GET", f"{dag_id}/dagRuns/{quote(run_id, safe='')}", None, tolerated=404)
        return answer.json() if answer.is_success else None

    def read_run(self, dag_id: str, run_id: str, path: str, query: dict[str, Any]) -> Any:
        return self._call("GET", f"{dag_id}/dagRuns/{quote(run_id, safe='')}{path}?{urlencode(query)}", None).json()

    def start_once(
        self, dag_id: str, name: str, key: str | None, conf: dict[str, Any], check: Callable[[], object] = lambda: None
    ) -> Started:
        """A key belongs to one user and one body.

        A request that is repeated is not checked again, since its own run may have changed things.
        """
        user = hashlib.sha256(self.user_name.encode()).hexdigest()[:12]
        run_id = f"{name}__{key}__{user}" if key else f"{name}__{uuid.uuid4().hex[:12]}"
        if not (found := self.run(dag_id, run_id)):
            check()
            body = {"dag_run_id": run_id, "logical_date": None, "conf": conf}
            if not self._call("POST", f"{dag_id}/dagRuns", body, tolerated=409).is_success:
                found = self.run(dag_id, run_id)  # Another request with that key has just got there first.
        if found and (found["conf"], found["triggering_user_name"]) != (conf, self.user_name):
            message = f"This Idempotency-Key was used for another request, which started the run {run_id}."
            raise RefusalError(409, message, "Send a new key with each new request.")
        return Started(dag_id=dag_id, run_id=run_id)

    def who_marked_failed(self, dag_id: str, run_id: str) -> str | None:
        """None if Airflow's audit log does not say, or the caller may not read it."""
        query = {"dag_id": dag_id, "run_id": run_id, "included_events": _MARKING_EVENTS, "order_by": "-when"}
        answer = from_thread.run(self._send, "GET", f"{address('/api/v2/eventLogs')}?{urlencode(query, True)}", None)
        events = answer.json()["event_logs"] if answer.is_success else []
        return next((each["owner"] for each in events if "failed" in (each["extra"] or "")), None)

    def clear(self, dag_id: str, run_id: str, task_id: str) -> None:
        # With only_failed, which is the default, the setups that succeeded would not run again.
        options = {"dry_run": False, "only_failed": False, "include_downstream": True, "reset_dag_runs": True}
        self._call("POST", f"{dag_id}/clearTaskInstances", {"dag_run_id": run_id, "task_ids": [task_id], **options})

    def _call(self, method: str, path: str, body: object, tolerated: int | None = None) -> httpx.Response:
        answer = from_thread.run(self._send, method, f"{address('/api/v2/dags')}/{path}", body)
        if answer.is_success or answer.status_code == tolerated:
            return answer
        message = f"Airflow answered {answer.status_code}: {shorten(answer.text, 300)}."
        if answer.status_code in (401, 403):
            raise RefusalError(answer.status_code, message, "Ask an Airflow admin for that right on Slipway's DAGs.")
        raise SlipwayError(Code.INTERNAL_ERROR, message, "Check that all of this version's DAG files are loaded.")

    async def _send(self, method: str, path: str, body: object) -> httpx.Response:
        # The application that this plugin is mounted in, which does not exist yet when plugins are imported.
        from airflow.api_fastapi.main import app

        transport = httpx.ASGITransport(app, raise_app_exceptions=False)
        async with httpx.AsyncClient(transport=transport, base_url="http://airflow") as http:
            headers = {"Authorization": f"Bearer {self._token}", "Accept": "application/json"}
            return await http.request(method, path, json=body, headers=headers)


async def _as_caller(request: Request, user: GetUserDep) -> AirflowApi:
    return AirflowApi(request, user)


Airflow = Annotated[AirflowApi, Depends(_as_caller)]
