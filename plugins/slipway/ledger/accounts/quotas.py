"""Quotas on live submissions, and on the GPUs that they may scale to."""

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from slipway.core.errors import Code, SlipwayError
from slipway.ledger.tables import SubmissionRow
from slipway.serving.replicas import Replicas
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
    wanted = gpus_per_replica(row) * replicas.max
    if wanted > (0 if row.may_sleep and replicas.min else row.reserved_gpus):
        theirs, overall = _reserved_elsewhere(db, row)
        if (limit := settings.max_gpus_per_developer) is not None and theirs + wanted > limit:
            message = f"{_named(row.developer_uid)} holds {theirs} of {limit} GPUs, and {row.id} needs {wanted}."
            remedy = "Deactivate or scale down another submission, or ask for fewer replicas or a smaller profile."
            raise SlipwayError(Code.QUOTA_EXCEEDED, message, remedy, field="max_replicas")
        if (limit := settings.max_gpus) is not None and overall + wanted > limit:
            message = f"The platform has given out {overall} of its {limit} GPUs, and {row.id} needs {wanted}."
            raise SlipwayError(Code.NO_CAPACITY, message, "Try again when some are free, or raise SLIPWAY_MAX_GPUS.")


def gpus_per_replica(row: SubmissionRow) -> int:
    """At least one, which covers its quantizer, and keeps quotas working where services run on CPUs."""
    return max(1, row.plan.service_size.gpus if row.plan and row.plan.service_size else 0)


def gpu_seconds_per_reply(row: SubmissionRow) -> float | None:
    """Of a replica at its capacity. None if that was not measured."""
    rate = row.stress and row.stress.requests_per_s
    return round(gpus_per_replica(row) / rate, 4) if rate else None


def _reserved_elsewhere(db: Session, row: SubmissionRow) -> tuple[int, int]:
    """Its developer's GPUs, and everyone's. Submissions without a developer share one quota, or they would have none.

    A shared service counts once. What may sleep does not count, since the gateway makes it give way.
    """
    most = func.max(SubmissionRow.reserved_gpus)
    by_service = select(most.filter(SubmissionRow.developer_uid == row.developer_uid), most)
    by_service = by_service.where(SubmissionRow.status.in_(LIVE), ~SubmissionRow.may_sleep)
    by_service = by_service.where(SubmissionRow.service_name != row.service_name).group_by(SubmissionRow.service_name)
    theirs, overall = db.execute(select(*map(func.sum, by_service.subquery().c))).one()
    return int(theirs or 0), int(overall or 0)


def _named(developer: str | None) -> str:
    return developer or "The developer without a uid"
