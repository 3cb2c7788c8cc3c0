"""The last request for a submission wins. Requests are ordered by when they were made, not by their tasks."""

from sqlalchemy import select, tuple_
from sqlalchemy.orm import Session

from slipway.accounts.rights import may_manage
from slipway.core.errors import Code, SlipwayError
from slipway.ledger.runs.tickets import find
from slipway.ledger.tables import RunRow
from slipway.settings import Settings


def overtaken_error(db: Session, run: RunRow, submission_id: str, settings: Settings) -> SlipwayError | None:
    """The error for a run whose request a later one has overtaken. None if it is still the last.

    Anyone may ask to end an id that does not exist yet. That counts only against their own submission.
    """
    submitter = row.submitted_by if (row := find(db, submission_id)) else run.user_name
    is_later = tuple_(RunRow.requested_at, RunRow.id) > (run.requested_at, run.id)
    query = select(RunRow).filter_by(request_for=submission_id).where(is_later).order_by(RunRow.requested_at.desc())
    later = next((each for each in db.scalars(query) if may_manage(each.user_name, submitter, settings)), None)
    return overtaken_by(later, submission_id) if later else None


def overtaken_by(later: RunRow, subject: str) -> SlipwayError:
    message = f"A later request for {subject} has overtaken this one: the run {later.run_id} of {later.dag_id}."
    return SlipwayError(Code.CANCELLED, message, "Follow that run, or make this request again if it is still wanted.")


def require_last(db: Session, run: RunRow, submission_id: str, settings: Settings) -> None:
    """Records the run's request. Raises `cancelled` if a later one has been seen already."""
    if error := overtaken_error(db, run, submission_id, settings):
        raise error
    run.request_for = submission_id


def require_not_cancelled(db: Session, run: RunRow, settings: Settings) -> None:
    """For a deploy run that has no submission yet, and may have had no row when it was cancelled."""
    for cancel in db.scalars(select(RunRow).filter_by(cancels=run.run_id)):
        if run.is_before(cancel) and may_manage(cancel.user_name, run.user_name, settings):
            message = f"The run {cancel.run_id} cancelled it on request."
            raise SlipwayError(Code.CANCELLED, message, "Submit it again if it is wanted.")
