"""Keeps how each try of a run ended, so that neither a retry nor a later run erases it."""

from sqlalchemy.orm import Session

from slipway.core.dags import DEPLOY_DAG
from slipway.core.errors import Failure
from slipway.core.ticket import Ticket
from slipway.ledger.database import Ledger
from slipway.ledger.reports import report_of_run
from slipway.ledger.runs.run_queries import last_try
from slipway.ledger.tables import RunRow, SubmissionRow, TryRow
from slipway.reports.report import Report


def end_try(ledger: Ledger, ticket: Ticket, *, is_done: bool = False) -> tuple[Report, Failure | None]:
    """Returns the run's report, and why it failed if it did.

    A deploy run fails with its submission. Any other run either `is_done`, or has a failure of its own.
    """
    with ledger.writing() as db:
        run = db.get_one(RunRow, ticket.run)
        if is_done:
            run.failure = None
        failure = _keep(db, run)
        return report_of_run(db, run), failure


def keep_last_try(db: Session, row: SubmissionRow) -> None:
    """Call it before a submission is reopened. Its run may have died before it gave a verdict."""
    run = db.get_one(RunRow, row.deploy_run)
    if not ((ended := last_try(db, run)) and ended.attempt == run.attempt):
        _keep(db, run)


def _keep(db: Session, run: RunRow) -> Failure | None:
    """A task that is cleared, and changes nothing, makes no new try."""
    report, last = report_of_run(db, run).model_copy(update={"tries": ()}), last_try(db, run)
    failure = report.failure if run.dag_id == DEPLOY_DAG else run.failure
    if last is None or (last.attempt, last.failure) != (run.attempt, failure):
        about = {"submission_id": run.submission_id, "attempt": run.attempt}
        db.add(TryRow(run=run.id, number=last.number + 1 if last else 1, failure=failure, report=report, **about))
    return failure
