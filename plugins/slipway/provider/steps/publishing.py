"""The step that makes a submission deployed."""

from slipway.ledger.submissions import progress
from slipway.provider.notifying.events import announce
from slipway.provider.operators.endpoint import route_callers
from slipway.provider.run import Run


def publish(run: Run) -> None:
    """Records the submission as deployed, announces it, and promotes it if it names an endpoint."""
    # A retry announces again, under the same id, in case the first try died in between.
    if run.is_retry or not run.is_deployed():
        progress.publish(run.ledger, run.ticket, run.settings)
        announce(run, run.ticket)
    route_callers(run)
