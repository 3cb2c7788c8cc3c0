"""Submits a model from a user's own DAG. It needs only Slipway's address, so it works from any Airflow."""

import asyncio
import hashlib
import json
from collections.abc import AsyncIterator, Mapping
from typing import Any

from airflow.sdk import BaseOperator, Context
from airflow.sdk.exceptions import AirflowFailException
from airflow.triggers.base import BaseTrigger, TriggerEvent

from slipway.client import Action, ApiError, Client, SlipwayError, Started
from slipway.core.dags import DEPLOY_DAG
from slipway.core.errors import Code, Failure, Owner
from slipway.provider.connection import SlipwayHook

_UNDER_WAY = ("queued", "running")


class SubmitModelOperator(BaseOperator):
    """Pushes any folder, submits, waits, and returns the report. It fails with the failure's cause and remedy.

    A retry follows the run that the first try started, and has it retried if the platform was at fault.
    """

    template_fields = ("submission", "slipway_conn_id")
    template_fields_renderers = {"submission": "json"}  # noqa: RUF012

    def __init__(
        self,
        *,
        submission: Mapping[str, Any],
        slipway_conn_id: str = SlipwayHook.default_conn_name,
        deferrable: bool = True,
        poll_interval: float = 10,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.submission, self.slipway_conn_id = submission, slipway_conn_id
        self.deferrable, self.poll_interval = deferrable, poll_interval

    def execute(self, context: Context) -> dict[str, Any]:
        with SlipwayHook(self.slipway_conn_id).get_conn() as client:
            try:
                run = self._start(client, context)
            except SlipwayError as error:
                if error.code.owner is Owner.SUBMITTER:
                    raise AirflowFailException(str(error)) from None
                raise
            self.log.info("Following the run %s", run.run_id)
            if not self.deferrable:
                client.wait(run)
            elif client.state(run) in _UNDER_WAY:
                trigger = RunEndedTrigger(self.slipway_conn_id, run.run_id, self.poll_interval)
                self.defer(trigger=trigger, method_name="execute_complete")
        return self.execute_complete(context, {"run_id": run.run_id})

    def execute_complete(self, context: Context, event: dict[str, str]) -> dict[str, Any]:
        with SlipwayHook(self.slipway_conn_id).get_conn() as client:
            succeeded, report = client.wait(Started(dag_id=DEPLOY_DAG, run_id=event["run_id"]))
        if succeeded:
            return report.model_dump(mode="json")
        if report.failure and not _may_pass(report.failure):
            raise AirflowFailException(str(report.failure))
        unexplained = SlipwayError(Code.INTERNAL_ERROR, f"The run {event['run_id']} failed.", "Read its logs.")
        raise SlipwayError.of(report.failure or unexplained)

    def _start(self, client: Client, context: Context) -> Started:
        conf, task = client.with_pushes(self.submission), context["ti"]
        # Labels may name the try. A model that was trained again is a new submission.
        model = {name: value for name, value in conf.items() if name != "labels"}
        identity = [client.session.username, task.dag_id, task.run_id, task.task_id, task.map_index, model]
        digest = hashlib.sha256(json.dumps(identity, sort_keys=True, default=str).encode()).hexdigest()
        run = Started(dag_id=DEPLOY_DAG, run_id=f"submit__{digest[:32]}")
        if (state := client.state(run)) is None:
            return client.submit(conf, run_id=run.run_id)
        if state == "failed":
            report = client.run_report(run.run_id)
            if report.submission_id and report.failure and _may_pass(report.failure):
                return client.act(report.submission_id, Action.RETRY)
        return run


def _may_pass(failure: Failure) -> bool:
    return failure.owner is Owner.PLATFORM and failure.code is not Code.CANCELLED


class RunEndedTrigger(BaseTrigger):
    def __init__(self, slipway_conn_id: str, run_id: str, poll_interval: float) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.slipway_conn_id, self.run_id, self.poll_interval = slipway_conn_id, run_id, poll_interval

    def serialize(self) -> tuple[str, dict[str, Any]]:
        arguments = {name: getattr(self, name) for name in ("slipway_conn_id", "run_id", "poll_interval")}
        return f"{__name__}.{type(self).__name__}", arguments

    async def run(self) -> AsyncIterator[TriggerEvent]:
        with await asyncio.to_thread(SlipwayHook(self.slipway_conn_id).get_conn) as client:
            while await asyncio.to_thread(self._is_under_way, client):
                await asyncio.sleep(self.poll_interval)
        yield TriggerEvent({"run_id": self.run_id})

    def _is_under_way(self, client: Client) -> bool:
        """A run goes on while Slipway's API server is down, so this does too."""
        try:
            return client.state(Started(dag_id=DEPLOY_DAG, run_id=self.run_id)) in _UNDER_WAY
        except SlipwayError as error:
            self.log.warning("Could not ask about the run: %s", error.message)
            return not (isinstance(error, ApiError) and error.is_about_access)
