"""Which run may change a submission.

A submission has one current run and an attempt number, and every write checks both against the run's ticket.
The last request wins. Requests are ordered by when they were made, and not by when their runs started.
"""

from sqlalchemy import select, tuple_
from sqlalchemy.orm import Session

from slipway.core.dags import DEPLOY_DAG
from slipway.core.errors import Code, RefusalError, SlipwayError, not_found
from slipway.core.ticket import Ticket
from slipway.ledger.accounts.teams import rights_of
from slipway.ledger.tables import ApplyRow, RunRow, SubmissionRow
from slipway.settings import Settings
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
    raise not_found(submission_id, "Check it with `slipway list`.")


def require_deployed(row: SubmissionRow) -> SubmissionRow:
    if row.should_serve:
        return row
    state = "being ended" if row.closing else row.status
    raise RefusalError(409, f"{row.id} is {state}, not deployed.", "Wait for it, or redeploy it.")


def taken_over_error(db: Session, row: SubmissionRow) -> SlipwayError:
    run = db.get_one(RunRow, row.current_run)
    message = f"{row.id} was taken over by {run.request}."
    return SlipwayError(Code.CANCELLED, message, "Check its status, and redeploy it if it is wanted.")


def _not_admitted(message: str) -> SlipwayError:
    remedy = "Clear the task with its downstream tasks and without 'only failed', so that admit runs again."
    return SlipwayError(Code.CANCELLED, message, remedy)


def hand_to(row: SubmissionRow, run: RunRow) -> None:
    """Begins a new attempt."""
    row.current_run, row.attempt = run.id, row.attempt + 1
    run.submission_id, run.attempt, run.failure = row.id, row.attempt, None
    run.cleaned_up, run.failure_field = False, None


def overtaken_error(db: Session, run: RunRow, submission_id: str, settings: Settings) -> SlipwayError | None:
    """The error for a run whose request a later one has overtaken. None if it is still the last.

    Anyone may ask to end an id that does not exist yet. That counts only against their own submission.
    """
    owner = row.owner if (row := find(db, submission_id)) else run.user_name
    is_later = tuple_(RunRow.requested_at, RunRow.id) > (run.requested_at, run.id)
    query = select(RunRow).filter_by(request_for=submission_id).where(is_later).order_by(RunRow.requested_at.desc())
    later = next(
        (each for each in db.scalars(query) if rights_of(db, each.user_name, settings).may_manage(owner)), None
    )
    return overtaken_by(later, submission_id) if later else None


def overtaken_by(later: RunRow, subject: str) -> SlipwayError:
    message = f"A later request for {subject} has overtaken this one: {later.request}."
    return SlipwayError(Code.CANCELLED, message, "Make this request again if it is still wanted.")


def require_last(db: Session, run: RunRow, submission_id: str, settings: Settings) -> None:
    """Records the run's request. Raises `cancelled` if a later one has been seen already."""
    if error := overtaken_error(db, run, submission_id, settings):
        raise error
    run.request_for = submission_id


def require_not_cancelled(db: Session, run: RunRow, settings: Settings) -> None:
    """For a deploy run that has no submission yet, and may have had no row when it was cancelled."""
    for cancel in db.scalars(select(RunRow).filter_by(cancels=run.run_id)):
        if run.is_before(cancel) and rights_of(db, cancel.user_name, settings).may_manage(run.user_name):
            message = f"It was cancelled on {cancel.request}."
            raise SlipwayError(Code.CANCELLED, message, "Submit it again if it is wanted.")


def require_latest_apply(db: Session, run: RunRow) -> None:
    """A run of `slipway apply` does nothing once a later `apply` has begun on any of the same models."""
    if run.apply and (error := overtaken_apply_error(db, db.get_one(ApplyRow, run.apply))):
        raise error


def overtaken_apply_error(db: Session, own: ApplyRow) -> SlipwayError | None:
    later = select(ApplyRow).where(tuple_(ApplyRow.requested_at, ApplyRow.id) > (own.requested_at, own.id))
    if not (newer := next((each for each in db.scalars(later) if each.scope.overlaps(own.scope)), None)):
        return None
    message = f"A later `slipway apply`, by {newer.user_name}, has overtaken this one."
    return SlipwayError(Code.CANCELLED, message, "Apply these files again only if they are the newest.")
