"""What a page knows of the person who is looking: what they may do, and how their last request is going."""

from typing import NamedTuple

from slipway.core.errors import Failure
from slipway.ledger.accounts.teams import read_rights
from slipway.ledger.serving.canary_queries import had_canary
from slipway.provider.hooks import PlatformHook
from slipway.web import lookups
from slipway.web.airflow_api import AirflowApi

_REQUESTS = {
    "canary": "The canary",
    "cancel": "The cancellation",
    "close": "The change of access",
    "open": "The change of access",
    "deactivate": "The deactivation",
    "delete": "The deletion",
    "drop_evals": "The change of suites",
    "require_evals": "The change of suites",
    "eval": "The evaluation",
    "promote": "The promotion",
    "redeploy": "The redeploy",
    "rollback": "The rollback",
    "scale": "The scaling",
    "split": "The split",
    "teardown": "The teardown",
}


class Requested(NamedTuple):
    title: str
    dag_id: str
    run_id: str
    state: str
    failure: Failure | None

    @property
    def is_under_way(self) -> bool:
        return self.state in ("queued", "running")


class Viewer:
    def __init__(self, platform: PlatformHook, airflow: AirflowApi) -> None:
        self._platform, self._airflow = platform, airflow
        self.name = airflow.user_name
        self.rights = read_rights(platform.ledger, self.name, platform.settings)
        self._may_trigger: dict[str, bool] = {}
        self.requested = self._follow(airflow.request.query_params.get("after", ""))

    def why_not(self, dag_id: str, *owners: str | None) -> str | None:
        """Why they cannot start a run of that DAG, on what belongs to those owners. None if they can."""
        if dag_id not in self._may_trigger:
            self._may_trigger[dag_id] = self._airflow.may_trigger(dag_id)
        if not self._may_trigger[dag_id]:
            return "Your Airflow user may look at this, but not trigger the DAGs that change it. Ask an Airflow admin."
        for owner in owners:
            if not self.rights.may_manage(owner):
                return f"Only {f'{owner}, who owns it, and ' if owner else ''}Slipway's admins may change it."
        return None

    def _follow(self, run_id: str) -> Requested | None:
        if not (run := lookups.airflow_run(self._airflow, run_id)):
            return None
        failure = lookups.run(self._platform, self._airflow, run_id).failure if run["state"] == "failed" else None
        title = _REQUESTS.get(run_id.partition("__")[0], "The retry")
        if title == _REQUESTS["canary"] and run["state"] == "success" and not had_canary(self._platform.ledger, run_id):
            title = "There was nothing to compare it with, so no canary ran. The promotion"
        return Requested(title, run["dag_id"], run_id, run["state"], failure)
