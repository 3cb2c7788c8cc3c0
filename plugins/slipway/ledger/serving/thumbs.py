"""Records thumbs, and reads their totals."""

from datetime import datetime

from sqlalchemy import ColumnElement, delete, func, select, update
from sqlalchemy.dialects.postgresql import insert
from sqlalchemy.orm import Session

from slipway.ledger.database import Ledger, add_to
from slipway.ledger.tables import CanaryRow, SubmissionRow, TargetRow, ThumbRow, ThumbTotalRow, now
from slipway.serving.canary_counts import Counts, Observation
from slipway.serving.feedback import Origin, Thumbs


def record(ledger: Ledger, answer_id: str, origin: Origin, endpoint: str, *, is_up: bool) -> None:
    """It replaces an earlier one for that answer."""
    with ledger.writing_own_rows() as db:
        submission_id = db.scalars(select(SubmissionRow.id).filter_by(number=origin.submission)).one()
        whose = {"submission_id": submission_id, "endpoint": endpoint}
        new = insert(ThumbRow).values(id=answer_id, canary=origin.canary or None, is_up=is_up, at=now(), **whose)
        if db.scalar(new.on_conflict_do_nothing().returning(ThumbRow.id)):
            add_to(db, ThumbTotalRow, whose, up=int(is_up), down=int(not is_up))
            return
        turned = update(ThumbRow).filter_by(id=answer_id, is_up=not is_up).values(is_up=is_up)
        if (counted_at := db.scalar(turned.returning(ThumbRow.endpoint))) is not None:
            change = 1 if is_up else -1
            add_to(db, ThumbTotalRow, whose | {"endpoint": counted_at}, up=change, down=-change)


def of_submission(db: Session, submission_id: str) -> Thumbs | None:
    return _total(db, ThumbTotalRow.submission_id == submission_id)


def of_endpoint(db: Session, name: str) -> Thumbs | None:
    """For its answers from the submissions that it points to now."""
    targets = select(TargetRow.submission_id).filter_by(name=name)
    return _total(db, (ThumbTotalRow.endpoint == name) & ThumbTotalRow.submission_id.in_(targets))


def of_canary(db: Session, canary: int) -> list[Observation]:
    sides = func.date_trunc("second", ThumbRow.at).label("second"), ThumbRow.submission_id == CanaryRow.candidate
    query = (
        select(*sides, func.count(), func.count().filter(~ThumbRow.is_up))
        .join_from(ThumbRow, CanaryRow, CanaryRow.run == ThumbRow.canary)
        .where(ThumbRow.canary == canary)
    )
    return [
        Observation(at, is_candidate, Counts(rated=rated, disliked=disliked))
        for at, is_candidate, rated, disliked in db.execute(query.group_by(*sides))
    ]


def forget(db: Session, before: datetime) -> None:
    """Their totals stay, and so does what a canary was judged by."""
    db.execute(delete(ThumbRow).where(ThumbRow.at < before, ThumbRow.canary.is_(None)))


def _total(db: Session, chosen: ColumnElement[bool]) -> Thumbs | None:
    up, down = db.execute(select(func.sum(ThumbTotalRow.up), func.sum(ThumbTotalRow.down)).where(chosen)).one()
    return Thumbs.of(int(up or 0), int(down or 0))
