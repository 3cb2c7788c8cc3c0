"""The step that makes a submission deployed."""

from slipway.core.dags import ENDPOINT_DAG
from slipway.ledger import reports
from slipway.ledger.submissions import progress
from slipway.provider.notifying.events import announce
from slipway.provider.operators.endpoint import route_callers
from slipway.provider.run import Run
from slipway.provider.triggering import trigger
from slipway.serving.endpoints import EndpointAction, EndpointRequest
from slipway.submission.status import Status


def publish(run: Run) -> None:
    """Records the submission as deployed, announces it, and promotes it if it names an endpoint."""
    # A retry announces again, under the same id, in case the first try died in between.
    if run.is_retry or not run.is_deployed():
        progress.publish(run.ledger, run.ticket, run.settings)
        announce(run, run.ticket)
    route_callers(run)
    _start_canary(run)


def _start_canary(run: Run) -> None:
    """Only at its first deployment. The run's id is fixed, so a retry starts no second one."""
    report = reports.own_report(run.ledger, run.ticket)
    asked, is_first = report.submission, sum(change.status is Status.DEPLOYED for change in report.history) == 1
    if asked and asked.endpoint and asked.rollout == "canary" and is_first and asked.endpoint not in report.endpoints:
        request = EndpointRequest(
            endpoint=asked.endpoint, action=EndpointAction.CANARY, submission_id=report.submission_id
        )
        trigger(run, ENDPOINT_DAG, f"canary__{asked.endpoint}__{report.submission_id}", request.as_conf())
