"""The steps of a teardown, shared by the failure branch, `teardown_submission`, the sweeper and the judge."""

import logging
from typing import Self

from pydantic import model_validator

from slipway.core.dags import DEPLOY_DAG, Conf
from slipway.core.errors import Code, SlipwayError
from slipway.core.ticket import Ticket
from slipway.ledger.submissions import cleanup
from slipway.ledger.submissions.transitions import Actor
from slipway.ledger.tables import Closing, SubmissionRow
from slipway.provider.notifications import announce
from slipway.provider.run import Run
from slipway.submission.model import SubmissionId

log = logging.getLogger(__name__)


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


def end_unasked(run: Run, row: SubmissionRow, how: Closing, cause: SlipwayError, actor: Actor) -> None:
    """All the steps in one task."""
    if not (ticket := cleanup.take_over_if_unchanged(run.ledger, run.ticket, row, how, cause, actor)):
        log.info("%s has changed meanwhile, and is left alone", row.id)
        return
    run.workloads_of(ticket).remove_and_wait()
    for uri in cleanup.release(run.ledger, ticket, run.settings):
        run.store(uri).empty()
    if finish_cleanup(run, ticket):
        announce(run, ticket)


class TeardownRequest(Conf):
    problem = "The conf does not name a submission to end."
    remedy = (
        'Give {"submission_id": "…"}, with "keep_builds": true to deactivate it, '
        'and "force": true if an endpoint points to it. To cancel a run, give only its "run_id".'
    )

    submission_id: SubmissionId | None = None
    keep_builds: bool | None = False
    force: bool = False
    run_id: str | None = None

    @model_validator(mode="after")
    def _names_one_thing(self) -> Self:
        if (self.submission_id is None) == (self.run_id is None) or not (self.run_id or "").isprintable():
            raise ValueError(self.problem)
        return self
