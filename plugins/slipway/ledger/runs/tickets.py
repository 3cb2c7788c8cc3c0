"""A submission has one current run and an attempt number. Every write checks both."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from slipway.core.dags import DEPLOY_DAG
from slipway.core.errors import Code, SlipwayError
from slipway.core.refusals import NotFoundError, WrongStateError
from slipway.core.ticket import Ticket
from slipway.ledger.tables import RunRow, SubmissionRow
from slipway.submission.status import LIVE


def find(db: Session, submission_id: str | None) -> SubmissionRow | None:
    return db.scalar(select(SubmissionRow).where(SubmissionRow.id == submission_id)) if submission_id else None


def find_run(db: Session, run_id: str, dag_id: str | None = None) -> RunRow | None:
    """The newest run with that id. If several DAGs have one, the deploy run is chosen."""
    query = select(RunRow).filter_by(run_id=run_id).order_by((RunRow.dag_id == DEPLOY_DAG).desc(), RunRow.id.desc())
    return db.scalar((query.filter_by(dag_id=dag_id) if dag_id else query).limit(1))


def ticket_of(run: RunRow) -> Ticket:
    return Ticket(run=run.id, run_id=run.run_id, submission_id=run.submission_id, attempt=run.attempt)


def find_held(db: Session, ticket: Ticket) -> SubmissionRow | None:
    row = find(db, ticket.submission_id)
    return row if row and (row.current_run, row.attempt) == (ticket.run, ticket.attempt) else None


def require_held(db: Session, ticket: Ticket) -> SubmissionRow:
    if row := find_held(db, ticket):
        return row
    row = find(db, ticket.submission_id)
    raise taken_over_error(db, row) if row else _not_admitted("This run was not admitted.")


def require_live(db: Session, ticket: Ticket) -> SubmissionRow:
    """The submission, if this attempt holds it and it is pending or deployed. Otherwise raises `cancelled`."""
    row = require_held(db, ticket)
    if row.status not in LIVE:
        raise _not_admitted(f"{row.id} is {row.status}, so this task cannot run.")
    return row


def require_found(db: Session, submission_id: str) -> SubmissionRow:
    if row := find(db, submission_id):
        return row
    raise NotFoundError(submission_id, "Check it with `slipway list`.")


def require_deployed(row: SubmissionRow) -> SubmissionRow:
    if row.should_serve:
        return row
    state = "being ended" if row.closing else row.status
    raise WrongStateError(f"{row.id} is {state}, not deployed.", "Wait for it, or redeploy it.")


def taken_over_error(db: Session, row: SubmissionRow) -> SlipwayError:
    run = db.get_one(RunRow, row.current_run)
    message = f"{row.id} was taken over by the run {run.run_id} of {run.dag_id}."
    return SlipwayError(Code.CANCELLED, message, "Follow that run, or redeploy the submission if it is wanted.")


def _not_admitted(message: str) -> SlipwayError:
    remedy = "Clear the task with its downstream tasks and without 'only failed', so that admit runs again."
    return SlipwayError(Code.CANCELLED, message, remedy)


def hand_to(row: SubmissionRow, run: RunRow) -> None:
    """Begins a new attempt."""
    row.current_run, row.attempt = run.id, row.attempt + 1
    run.submission_id, run.attempt, run.failure = row.id, row.attempt, None
    run.cleaned_up, run.failure_field = False, None
