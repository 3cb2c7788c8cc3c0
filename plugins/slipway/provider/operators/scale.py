"""The task that scales a deployed submission, and the wait for its replicas."""

import time

from airflow.sdk import BaseOperator, Context
from airflow.sdk.exceptions import TaskDeferred

from slipway.core.errors import Code, SlipwayError
from slipway.ledger.serving import services
from slipway.provider.links import ReportLink
from slipway.provider.run import Run, stage
from slipway.provider.triggers import ReplicasTrigger
from slipway.provider.waiting.polling import happens_soon
from slipway.serving.replicas import ScaleRequest


class ScaleOperator(BaseOperator):
    """Checks the quotas, sets the service's replicas, and waits until enough are ready and the rest have gone."""

    operator_extra_links = (ReportLink(),)

    def execute(self, context: Context) -> None:
        with stage(context) as run:
            request = ScaleRequest.read(run.conf)
            run.ticket = services.scale(run.ledger, run.ticket, request.submission_id, request.replicas, run.settings)
            self._await(run, None)

    def execute_complete(self, context: Context, event: object, until: float) -> None:
        with stage(context) as run:
            self._await(run, until)

    def _await(self, run: Run, until: float | None) -> None:
        if late := await_replicas(run, until):
            raise SlipwayError(Code.NO_CAPACITY, late, "Wait, add GPUs, or scale it down again.")


def await_replicas(run: Run, until: float | None) -> str | None:
    """Defers to the operator's `execute_complete`, which must pass `until` on. If they are late, it says so."""
    until = until or time.time() + run.settings.scale_timeout_s
    if happens_soon(run.workloads.has_its_replicas, run.settings):
        return None
    if time.time() > until:
        return f"Not all of its replicas were ready after {run.settings.scale_timeout_s} s. They are still asked for."
    trigger = ReplicasTrigger(run.ticket.model_dump(), until=until)
    raise TaskDeferred(trigger=trigger, method_name="execute_complete", kwargs={"until": until})
