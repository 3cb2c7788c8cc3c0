"""Records thumbs, and reads their totals."""

from datetime import datetime

from sqlalchemy import ColumnElement, delete, func, select, update
from sqlalchemy.dialects.postgresql import insert
from sqlalchemy.orm import Session

from slipway.ledger.database import Ledger, add_to
from slipway.ledger.tables import CanaryRow, SubmissionRow, TargetRow, ThumbRow, ThumbTotalRow, now
from slipway.serving.canary_evidence import Observation
from slipway.serving.feedback import Origin, Thumbs


def record(
    ledger: Ledger, answer_id: str, origin: Origin, endpoint: str, *, is_up: bool, comment: str | None = None
) -> None:
    """It replaces an earlier one for that answer."""
    with ledger.writing_own_rows() as db:
        submission_id = db.scalars(select(SubmissionRow.id).filter_by(number=origin.submission)).one()
        whose = {"submission_id": submission_id, "endpoint": endpoint}
        in_canary = {name: getattr(origin, name) for name in ("canary", "conversation", "weight") if origin.canary}
        said = {"comment": comment, "disliked_at": None if is_up else now()}
        new = insert(ThumbRow).values(id=answer_id, is_up=is_up, at=now(), **whose, **in_canary, **said)
        if db.scalar(new.on_conflict_do_nothing().returning(ThumbRow.id)):
            add_to(db, ThumbTotalRow, whose, up=int(is_up), down=int(not is_up))
            return
        db.execute(update(ThumbRow).filter_by(id=answer_id).values(said))
        turned = update(ThumbRow).filter_by(id=answer_id, is_up=not is_up).values(is_up=is_up)
        if (counted_at := db.scalar(turned.returning(ThumbRow.endpoint))) is not None:
            change = 1 if is_up else -1
            add_to(db, ThumbTotalRow, whose | {"endpoint": counted_at}, up=change, down=-change)


def disliked_since(ledger: Ledger, since: datetime) -> list[str]:
    with ledger.reading() as db:
        return list(db.scalars(select(ThumbRow.id).where(ThumbRow.disliked_at > since)))


def of_submission(db: Session, submission_id: str) -> Thumbs | None:
    return _total(db, ThumbTotalRow.submission_id == submission_id)


def of_endpoint(db: Session, name: str) -> Thumbs | None:
    """For its answers from the submissions that it points to now."""
    targets = select(TargetRow.submission_id).filter_by(name=name)
    return _total(db, (ThumbTotalRow.endpoint == name) & ThumbTotalRow.submission_id.in_(targets))


def of_canary(db: Session, canary: int) -> list[Observation]:
    whose = ThumbRow.conversation, ThumbRow.weight, ThumbRow.submission_id == CanaryRow.candidate
    query = (
        select(*whose, func.min(ThumbRow.at), func.bool_or(~ThumbRow.is_up))
        .join_from(ThumbRow, CanaryRow, CanaryRow.run == ThumbRow.canary)
        .where(ThumbRow.canary == canary)
    )
    return [
        Observation(conversation or 0, weight or 0, is_candidate, at, rated=True, disliked=disliked)
        for conversation, weight, is_candidate, at, disliked in db.execute(query.group_by(*whose))
    ]


def forget(db: Session, before: datetime) -> None:
    """Their totals stay. Those of a canary stay until its own totals have been stored."""
    is_needed = select(CanaryRow.run).where(CanaryRow.run == ThumbRow.canary, CanaryRow.traffic.is_(None)).exists()
    db.execute(delete(ThumbRow).where(ThumbRow.at < before, ~is_needed))


def _total(db: Session, chosen: ColumnElement[bool]) -> Thumbs | None:
    up, down = db.execute(select(func.sum(ThumbTotalRow.up), func.sum(ThumbTotalRow.down)).where(chosen)).one()
    return Thumbs.of(int(up or 0), int(down or 0))
