"""A run's row, its stages, its failure, and how each of its tries ended."""

from collections.abc import Mapping
from datetime import datetime

from sqlalchemy import select, update
from sqlalchemy.dialects.postgresql import insert
from sqlalchemy.orm import Session

from slipway.core.dags import DEPLOY_DAG
from slipway.core.errors import Failure
from slipway.core.findings import Finding
from slipway.core.ticket import Ticket
from slipway.ledger.database import Ledger
from slipway.ledger.reports import report_of_run
from slipway.ledger.runs import webhooks
from slipway.ledger.runs.run_queries import last_try
from slipway.ledger.runs.tickets import find, find_held, ticket_of
from slipway.ledger.submissions import lifecycle
from slipway.ledger.tables import ApplyRow, RunRow, StageRow, SubmissionRow, TryRow, now
from slipway.reports.applied import apply_number
from slipway.reports.report import Report
from slipway.submission.status import Status


def open_run(
    ledger: Ledger, dag_id: str, run_id: str, fingerprint: str, requested_at: datetime, user_name: str | None
) -> Ticket:
    """Finds or creates the run's row. Any task may be the first, since `admit` may have failed before it got here."""
    key = {"dag_id": dag_id, "run_id": run_id, "fingerprint": fingerprint}
    with ledger.reading() as db:  # Most tasks need not wait for the writers' lock.
        if run := db.scalar(select(RunRow).filter_by(**key)):
            return ticket_of(run)
    with ledger.writing() as db:
        if not (run := db.scalar(select(RunRow).filter_by(**key))):
            status = Status.PENDING if dag_id == DEPLOY_DAG else None
            run = RunRow(**key, requested_at=requested_at, user_name=user_name, status=status)
            if apply := db.scalar(select(ApplyRow).filter_by(id=apply_number(run_id), user_name=user_name)):
                run.apply, run.requested_at = apply.id, apply.requested_at
            db.add(run)
            db.flush()
        return ticket_of(run)


def begin_stage(ledger: Ledger, ticket: Ticket, name: str, map_index: int) -> None:
    """Times a stage from its first try. Clearing a finished stage does not restart its clock."""
    with ledger.writing() as db:
        stage = {"run": ticket.run, "name": name, "map_index": map_index, "started_at": now()}
        db.execute(insert(StageRow).values(stage).on_conflict_do_nothing())


def end_stage(ledger: Ledger, ticket: Ticket, name: str, map_index: int) -> float | None:
    """Returns how long the stage took, or None if it had already ended."""
    with ledger.writing() as db:
        open_stage = update(StageRow).filter_by(run=ticket.run, name=name, map_index=map_index, ended_at=None)
        started = db.scalar(open_stage.values(ended_at=now()).returning(StageRow.started_at))
    return (now() - started).total_seconds() if started else None


def record_warnings(ledger: Ledger, ticket: Ticket, warnings: tuple[Finding, ...], names: Mapping[str, str]) -> None:
    """Stores warnings on the run, so that a refused run shows them too, and the `names` that it can be found by."""
    with ledger.writing() as db:
        db.execute(update(RunRow).filter_by(id=ticket.run).values(warnings=warnings, **names))


def record_failure(ledger: Ledger, ticket: Ticket, failure: Failure, *, overwrite: bool = True) -> None:
    """Fails a pending submission. Later failures, and failures after it was deployed, do not change it."""
    with ledger.writing() as db:
        run = db.get_one(RunRow, ticket.run)
        if run.dag_id == DEPLOY_DAG and (row := find_held(db, ticket)):
            if row.status is Status.PENDING:
                run.failure_field = failure.field
                lifecycle.fail(db, row, failure)
            return
        if run.attempt != ticket.attempt or (run.failure and not overwrite):
            return  # This task belongs to an earlier attempt, or the run has its failure already.
        row = find(db, ticket.submission_id)
        # If a teardown or the sweeper ended this run's submission, the submission's failure already says so.
        if not (row and row.deploy_run == run.id and row.failure):
            run.failure, run.failure_field = failure, failure.field
            if run.dag_id == DEPLOY_DAG:
                run.failure_code = failure.code
            if run.dag_id == DEPLOY_DAG and row is None:
                run.status = Status.FAILED
                webhooks.enqueue(db, report_of_run(db, run))  # A refusal is a final status.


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
