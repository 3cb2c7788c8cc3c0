"""A run's row, its stages and its failure."""

from collections.abc import Mapping
from datetime import datetime

from sqlalchemy import select, update
from sqlalchemy.dialects.postgresql import insert

from slipway.core.dags import DEPLOY_DAG
from slipway.core.errors import Failure
from slipway.core.findings import Finding
from slipway.core.ticket import Ticket
from slipway.ledger.database import Ledger
from slipway.ledger.reports import report_of_run
from slipway.ledger.runs import webhooks
from slipway.ledger.runs.tickets import find, find_held, ticket_of
from slipway.ledger.submissions import lifecycle
from slipway.ledger.tables import RunRow, StageRow, now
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
            db.add(run := RunRow(**key, requested_at=requested_at, user_name=user_name, status=status))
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
