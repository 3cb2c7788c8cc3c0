"""The task that frees a submission's GPUs."""

import time

from airflow.sdk import BaseOperator, Context

from slipway.cluster.workloads import REMOVAL_TIMEOUT_S
from slipway.ledger.submissions import submission_queries
from slipway.provider.links import ReportLink
from slipway.provider.run import stage
from slipway.provider.triggers import RemovalTrigger
from slipway.provider.waiting.polling import happens_soon


class DeleteServiceOperator(BaseOperator):
    """Deletes the service and pods of a submission that is being cleaned up, and waits until they are gone."""

    operator_extra_links = (ReportLink(),)

    def execute(self, context: Context, event: object = None, since: float | None = None) -> None:
        with stage(context) as run:
            if not submission_queries.needs_cleanup(run.ledger, run.ticket):
                self.log.info("This run holds nothing that is to be removed")
                return
            since = since or time.time()
            if happens_soon(run.workloads.remove, run.settings):
                return
            if time.time() > since + REMOVAL_TIMEOUT_S:
                raise run.workloads.stuck()
            trigger = RemovalTrigger(run.ticket.model_dump(), since=since)
            self.defer(trigger=trigger, method_name="execute", kwargs={"since": since})
