"""The tasks that start, scale and delete a submission's service."""

import time

from airflow.sdk import BaseOperator, Context
from airflow.sdk.exceptions import TaskDeferred

from slipway.cluster.api import Resource
from slipway.cluster.changes import service_manifest
from slipway.cluster.workloads import REMOVAL_TIMEOUT_S
from slipway.core.errors import Code, SlipwayError
from slipway.evaluation.gate.sharing import attach
from slipway.ledger.serving import services
from slipway.ledger.serving.routing_queries import headers_for, publish_config
from slipway.ledger.submissions import builds, submission_queries
from slipway.ledger.tables import SubmissionRow
from slipway.provider.links import ReportLink
from slipway.provider.operators.pod_log import copy_predictor_log
from slipway.provider.run import Run, stage
from slipway.provider.triggers import RemovalTrigger, ReplicasTrigger
from slipway.provider.waits import await_service, explain_failure, happens_soon, waiting_for_quota
from slipway.serving.service import ScaleRequest


class DeployOperator(BaseOperator):
    """Creates or joins an InferenceService, and waits until it is ready or it is known why it will not be."""

    operator_extra_links = (ReportLink(),)

    def execute(self, context: Context, event: object = None, until: float | None = None) -> None:
        with stage(context) as run:
            if not run.is_deployed():
                self._create(run, row := run.submission(), until)
                self._await(run, row)

    def execute_complete(self, context: Context, event: object) -> None:
        with stage(context) as run:
            if not run.is_deployed():
                self._await(run, run.submission())

    def _create(self, run: Run, row: SubmissionRow, until: float | None) -> None:
        run.workloads.remove_and_wait(earlier_only=True)
        services.start(run.ledger, run.ticket)
        if not (hosting := run.workloads.hosting()):
            run.check_not_cancelled()
            raise SlipwayError(Code.INTERNAL_ERROR, f"{row.id} was detached as it attached.", "Retry.")
        with waiting_for_quota(run, Resource.INFERENCE_SERVICE, service_manifest(hosting, "", run.settings), until):
            run.workloads.reconcile()

    def _await(self, run: Run, row: SubmissionRow) -> None:
        name, state = row.service_name, await_service(run, row, resume="execute_complete")
        copy_predictor_log(run, row)
        if state.error:
            run.check_not_cancelled()
            _mark_if_damaged(run, error := explain_failure(run, row, state.error))
            if error.retryable:
                services.stop(run.ledger, run.ticket)
                run.workloads.remove_and_wait(role="predictor")
            raise error
        run.workloads.reconcile()
        if not (url := run.submission().service.url):
            raise SlipwayError(Code.INTERNAL_ERROR, f"The service {name} was lost as it became ready.", "Retry.")
        try:
            if row.shared_service:
                attach(url, headers_for(run.ledger, row), run.settings)
        except SlipwayError as error:
            _mark_if_damaged(run, error)
            raise
        self.log.info("%s is ready at %s", name, url)


def _mark_if_damaged(run: Run, error: SlipwayError) -> None:
    for build in submission_queries.builds_of(run.ledger, run.ticket).values():
        if error.field == f"{build.kind}_build":  # The predictor's checksums have found it so.
            builds.mark_damaged(run.ledger, build)


class ScaleOperator(BaseOperator):
    """Checks the quotas, sets the service's replicas, and waits until enough are ready and the rest have gone."""

    operator_extra_links = (ReportLink(),)

    def execute(self, context: Context) -> None:
        with stage(context) as run:
            request = ScaleRequest.read(run.conf)
            publish_config(run.ledger, run.settings)  # So that the gateway holds wakes to the same quotas.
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
