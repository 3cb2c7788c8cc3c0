"""The steps of a teardown, shared by the failure branch and by `teardown_submission`."""

from slipway.core.dag_ids import DEPLOY_DAG
from slipway.core.errors import Code, SlipwayError
from slipway.core.ticket import Ticket
from slipway.ledger import cleanup
from slipway.provider.confs import TeardownRequest
from slipway.provider.events import announce
from slipway.provider.run import Run


def take_ownership(run: Run) -> str | None:
    """Takes the submission from whichever run has it. A run that is working on it stops with `cancelled`."""
    request = TeardownRequest.read(run.conf)
    if request.submission_id:
        options = {"keep_builds": bool(request.keep_builds), "force": request.force}
        run.ticket = cleanup.withdraw(run.ledger, run.ticket, request.submission_id, run.settings, **options)
    else:
        run.ticket = cleanup.cancel(run.ledger, run.ticket, str(request.run_id), run.settings)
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
