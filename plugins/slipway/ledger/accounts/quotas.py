"""Quotas on live submissions, and on the GPUs that they may scale to."""

from datetime import timedelta

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from slipway.core.errors import Code, SlipwayError
from slipway.ledger.tables import CallRow, SubmissionRow, now
from slipway.serving.quotas import BUSY_S, Reservation, excess, gpus_held
from slipway.serving.service import Replicas
from slipway.settings import Settings
from slipway.submission.status import LIVE


def check_live_quota(db: Session, developer: str | None, settings: Settings, besides: str = "") -> None:
    counts = select(func.count().filter(SubmissionRow.developer_uid == developer), func.count())
    theirs, overall = db.execute(counts.where(SubmissionRow.status.in_(LIVE), SubmissionRow.id != besides)).one()
    if (limit := settings.max_live_per_developer) is not None and theirs >= limit:
        message = f"{_named(developer)} has reached the limit of {limit} live submissions."
        raise SlipwayError(Code.QUOTA_EXCEEDED, message, "Deactivate or tear down one of them, then submit again.")
    if (limit := settings.max_live) is not None and overall >= limit:
        message = f"The platform has reached its limit of {limit} live submissions."
        raise SlipwayError(Code.NO_CAPACITY, message, "Submit again when one has ended, or raise SLIPWAY_MAX_LIVE.")


def reserve_gpus(db: Session, row: SubmissionRow, replicas: Replicas, settings: Settings) -> None:
    check_gpu_quota(db, row, replicas, settings)
    row.replicas, row.reserved_gpus = replicas, gpus_per_replica(row) * replicas.max


def check_gpu_quota(db: Session, row: SubmissionRow, replicas: Replicas, settings: Settings) -> None:
    """Giving GPUs back is always allowed, even where a lowered quota is still exceeded."""
    wanted, developer = gpus_per_replica(row) * replicas.max, row.developer_uid
    if wanted <= (0 if row.may_sleep and replicas.min else row.reserved_gpus):
        return
    others = [each for each in _held(db) if each.submission_id != row.id]
    held = [*others, Reservation(row.id, row.service_name, developer, wanted, may_sleep=False)]
    over = excess(held, [developer], settings)
    if over.developers:
        theirs, limit = (
            gpus_held(each for each in others if each.developer == developer),
            settings.max_gpus_per_developer,
        )
        message = f"{_named(developer)} holds {theirs} of {limit} GPUs, and {row.id} needs {wanted}."
        remedy = "Deactivate or scale down another submission, or ask for fewer replicas or a smaller profile."
        raise SlipwayError(Code.QUOTA_EXCEEDED, message, remedy, field="max_replicas")
    if over.overall:
        given, limit = gpus_held(others), settings.max_gpus
        message = f"The platform has given out {given} of its {limit} GPUs, and {row.id} needs {wanted}."
        raise SlipwayError(Code.NO_CAPACITY, message, "Try again when some are free, or raise SLIPWAY_MAX_GPUS.")


def require_within_own_quotas(db: Session, developer: str | None, settings: Settings) -> None:
    """For a developer who has just been given submissions."""
    live, most = sum(each.developer == developer for each in reservations(db)), settings.max_live_per_developer
    if (most is not None and live > most) or excess(_held(db), [developer], settings).developers:
        message = f"With these, {_named(developer)} would be over the quota of live submissions or of GPUs."
        raise SlipwayError(Code.QUOTA_EXCEEDED, message, "Deactivate or scale down some of them first.")


def reservations(db: Session) -> list[Reservation]:
    row = SubmissionRow
    query = select(row.id, row.service_name, row.developer_uid, row.reserved_gpus, row.may_sleep)
    return list(map(Reservation._make, db.execute(query.where(row.status.in_(LIVE)))))


def gpus_per_replica(row: SubmissionRow) -> int:
    """At least one, which covers its quantizer, and keeps quotas working where services run on CPUs."""
    return max(1, row.plan.service_size.gpus if row.plan and row.plan.service_size else 0)


def gpu_seconds_per_reply(row: SubmissionRow) -> float | None:
    """Of a replica at its capacity. None if that was not measured."""
    rate = row.stress and row.stress.requests_per_s
    return round(gpus_per_replica(row) / rate, 4) if rate else None


def _held(db: Session) -> list[Reservation]:
    """One that may sleep and is idle holds nothing, since the gateway makes it give way."""
    busy = set(db.scalars(select(CallRow.submission_id).where(CallRow.last_at > now() - timedelta(seconds=BUSY_S))))
    return [each for each in reservations(db) if not each.may_sleep or each.submission_id in busy]


def _named(developer: str | None) -> str:
    return developer or "The developer without a uid"
