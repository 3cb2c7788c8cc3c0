"""Records how long pods held GPUs."""

from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta

from sqlalchemy import func, select, update
from sqlalchemy.dialects.postgresql import insert
from sqlalchemy.orm import Session

from slipway.accounts.usage import PodLifetime
from slipway.ledger.database import BATCH, Ledger
from slipway.ledger.tables import PodRow, ServiceRow, SubmissionRow

# A pod that was seen this recently is billed well enough by a guess.
_WATCHED = timedelta(seconds=5)


def record_pods(
    ledger: Ledger, pods: Sequence[PodLifetime], listed_at: datetime, submission_id: str | None
) -> set[str]:
    """`pods` are all that existed at `listed_at`, of one submission or of all.

    One that has vanished is taken to have ended halfway between then and when it was last seen. Returns the UIDs of
    the predictors for which that is a rough guess.
    """
    for start in range(0, len(pods), BATCH):
        with ledger.writing() as db:
            for pod in pods[start : start + BATCH]:
                _record(db, pod, listed_at)
    vanished = update(PodRow).where(PodRow.ended_at.is_(None), PodRow.seen_at < listed_at)
    vanished = vanished.filter_by(submission_id=submission_id) if submission_id else vanished
    with ledger.writing() as db:
        halfway = PodRow.seen_at + (listed_at - PodRow.seen_at).self_group().op("/")(2)
        ending = vanished.values(ended_at=halfway).returning(PodRow.uid, PodRow.role, PodRow.seen_at)
        ended = db.execute(ending, execution_options={"synchronize_session": False})
        return {uid for uid, role, seen_at in ended if role == "predictor" and listed_at - seen_at > _WATCHED}


def record_ends(ledger: Ledger, ends: Mapping[str, datetime]) -> None:
    """Replaces those guesses."""
    with ledger.writing() as db:
        for uid, end in ends.items():
            db.execute(update(PodRow).filter_by(uid=uid).values(ended_at=func.greatest(PodRow.seen_at, end)))


def record_pod(ledger: Ledger, pod: PodLifetime, seen_at: datetime) -> None:
    """For the gateway, whose wakes and sleeps a sweep could miss."""
    with ledger.writing_own_rows() as db:
        _record(db, pod, seen_at)


def _record(db: Session, pod: PodLifetime, seen_at: datetime) -> None:
    charged = db.execute(select(SubmissionRow.developer_uid).filter_by(id=pod.submission_id)).first()
    if charged or db.scalar(select(ServiceRow.pool.is_not(None)).filter_by(name=pod.submission_id)):
        payer = {"developer_uid": charged and charged.developer_uid, "is_shared": not charged}
        new = insert(PodRow).values(**pod._asdict(), **payer, seen_at=seen_at)
        changes = {"seen_at": seen_at, "ended_at": pod.ended_at}
        # An older listing that arrives late must not bring a pod back to life.
        is_newer = func.greatest(PodRow.seen_at, PodRow.ended_at) < seen_at
        db.execute(new.on_conflict_do_update(index_elements=[PodRow.uid], set_=changes, where=is_newer))
