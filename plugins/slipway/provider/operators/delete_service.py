"""The task that frees a submission's GPUs."""

import time

from airflow.sdk import BaseOperator, Context

from slipway.cluster.workloads import REMOVAL_TIMEOUT_S
from slipway.ledger import cleanup
from slipway.provider.links import ReportLink
from slipway.provider.operators.polling import happens_soon
from slipway.provider.run import stage
from slipway.provider.triggers import RemovalTrigger


class DeleteServiceOperator(BaseOperator):
    """Deletes the service and pods of a submission that is being cleaned up, and waits until they are gone."""

    operator_extra_links = (ReportLink(),)

    def execute(self, context: Context, event: object = None, since: float | None = None) -> None:
        with stage(context) as run:
            if not cleanup.needs_cleanup(run.ledger, run.ticket):
                self.log.info("This run holds nothing that is to be removed")
                return
            since = since or time.time()
            if happens_soon(run.workloads.remove, run.settings):
                return
            if time.time() > since + REMOVAL_TIMEOUT_S:
                raise run.workloads.stuck()
            trigger = RemovalTrigger(run.ticket.model_dump(), since=since)
            self.defer(trigger=trigger, method_name="execute", kwargs={"since": since})
