"""The steps of a teardown, shared by the failure branch and by `teardown_submission`."""

import logging

from slipway.core.dag_ids import DEPLOY_DAG
from slipway.core.errors import Code, SlipwayError
from slipway.core.report import Status
from slipway.core.ticket import Ticket
from slipway.ledger import cleanup, reports, runs
from slipway.provider.confs import TeardownRequest
from slipway.provider.events import announce
from slipway.provider.routing import apply_endpoints_of
from slipway.provider.run import Run, TaskFailedError

log = logging.getLogger(__name__)


def take_ownership(run: Run) -> str | None:
    """Takes the submission from whichever run has it. A run that is working on it stops with `cancelled`."""
    request = TeardownRequest.read(run.conf)
    if request.submission_id:
        options = {"keep_builds": bool(request.keep_builds), "force": request.force}
        run.ticket = cleanup.withdraw(run.ledger, run.ticket, request.submission_id, run.settings, **options)
    else:
        run.ticket = cleanup.cancel(run.ledger, run.ticket, str(request.run_id), run.settings)
    if run.ticket.submission_id:
        # An endpoint may have left it in the ledger, and not yet in the cluster.
        apply_endpoints_of(run, run.ticket.submission_id)
    return run.ticket.submission_id


def release_builds(run: Run) -> list[str]:
    """Gives up the builds that are not to be kept, and lists the prefixes that no submission claims any more."""
    return cleanup.release(run.ledger, run.ticket, run.settings)


def record_teardown(run: Run) -> None:
    """Checks that the objects are gone, and only then records and announces the final status."""
    refused = run.ticket.submission_id is None and run.ti.dag_id == DEPLOY_DAG
    if finish_cleanup(run, run.ticket) or refused:
        announce(run, run.ticket)


def finish_cleanup(run: Run, ticket: Ticket) -> bool:
    uris = cleanup.release(run.ledger, ticket, run.settings)
    for store in map(run.store, uris):
        if left := len(store.sizes()) + len(store.unfinished()):
            message = f"{store.uri} still holds {left} objects or uploads."
            raise SlipwayError(Code.STORAGE_UNAVAILABLE, message, "Clear release_builds.", permanent=True)
    return cleanup.finish(run.ledger, ticket, uris)


def verdict(run: Run) -> dict[str, object]:
    """The run's result is the submission's report. This task fails if the teardown did, or was overtaken."""
    if overtaken := cleanup.interruption(run.ledger, run.ticket, run.settings):
        runs.record_failure(run.ledger, run.ticket, overtaken.at("verdict"))
    report, failure = reports.own_report(run.ledger, run.ticket)
    result = report.model_dump(mode="json")
    unfinished = cleanup.needs_cleanup(run.ledger, run.ticket)
    if unfinished or (run.ticket.submission_id is None and report.status is not Status.TORNDOWN):
        stopped = SlipwayError(Code.INTERNAL_ERROR, "The teardown did not finish.", "Clear it, or await the sweeper.")
        failure = failure or stopped.at("verdict")
    elif failure is None or failure.code is not Code.CANCELLED:
        log.info("%s is %s", report.submission_id or "The cancelled run", report.status)
        return result
    run.ti.xcom_push("return_value", result)
    raise TaskFailedError(failure, cleanup_failed=unfinished)
