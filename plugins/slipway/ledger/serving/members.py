"""Which submissions a service has. Each function is part of its caller's transaction."""

import uuid
from datetime import datetime

from sqlalchemy import ColumnElement, func, select, update
from sqlalchemy.orm import Session

from slipway.ledger.submissions.submission_queries import claimed_builds
from slipway.ledger.tables import ServiceRow, StayRow, SubmissionRow, now
from slipway.planning.pool import Pool
from slipway.serving.service import Replicas
from slipway.settings import Settings
from slipway.submission.status import LIVE


def choose_shared_service(db: Session, row: SubmissionRow, settings: Settings) -> None:
    """The fullest that it fits on, or a new one. Its place is kept from now on, though it has yet to attach.

    Of two that are as full it takes the smaller window, which leaves the larger to those who need it.
    """
    assert row.plan
    uris = {claim.kind: build.uri for claim, build in claimed_builds(db, row.id)}
    own, before = Pool.of(row.plan, uris["model"], uris.get("reward"), settings), row.service
    others = func.count().filter(SubmissionRow.id != row.id)
    in_use = select(ServiceRow, others).join(SubmissionRow).where(ServiceRow.pool.is_not(None))
    in_use = in_use.where(SubmissionRow.status.in_(LIVE), SubmissionRow.closing.is_(None)).group_by(ServiceRow.name)
    fitting = {
        (-taken, service.pool.window, service.name): service
        for service, taken in db.execute(in_use)
        if service.pool and taken < service.pool.room and service.pool.takes(own)
    }
    row.service = fitting[min(fitting)] if fitting else ServiceRow(name=f"shared-{uuid.uuid4().hex[:10]}", pool=own)
    db.flush()
    if not before.pool:  # It was given one at admission, in case its adapter must be merged.
        db.delete(before)


def attach(db: Session, row: SubmissionRow) -> None:
    if not row.attached:
        row.attached = row.on_trial = True
        forget_if_ended(service := row.service)
        service.attempt = 1 if service.pool else row.attempt
        # The last to leave an earlier service of this name has paid until now.
        left = select(SubmissionRow.id).filter_by(service_name=service.name, attached=False)
        _end_stays(db, StayRow.service_name == service.name, StayRow.submission_id.in_(left))
        record_stay(db, row)


def leave(db: Session, row: SubmissionRow) -> None:
    """The last to leave ends the service, and pays until its pods have gone."""
    if row.attached:
        row.attached = False
        if _attached(db, row.service):
            _end_stays(db, StayRow.submission_id == row.id)
        else:
            row.service.attempt = None


def forget_if_ended(service: ServiceRow) -> None:
    if service.attempt is None:
        service.url = service.health = None


def _attached(db: Session, service: ServiceRow) -> list[SubmissionRow]:
    return list(db.scalars(select(SubmissionRow).filter_by(service_name=service.name, attached=True)))


def record_stay(db: Session, row: SubmissionRow) -> None:
    """Call it when a submission's payer or replicas may have changed. A shared service's bill is divided by these."""
    if row.attached and row.service.pool:
        asked = Replicas() if row.on_trial else row.replicas or Replicas()
        bounds = {"min_replicas": 0 if row.may_sleep else max(1, asked.min), "max_replicas": asked.max}
        stay = {"service_name": row.service_name, "submission_id": row.id, "developer_uid": row.developer_uid} | bounds
        if not db.scalar(select(StayRow.id).filter_by(**stay, ended_at=None)):
            its_own = StayRow.submission_id == row.id, StayRow.service_name == row.service_name
            db.add(StayRow(**stay, began_at=_end_stays(db, *its_own)))


def _end_stays(db: Session, *chosen: ColumnElement[bool]) -> datetime:
    db.execute(update(StayRow).where(StayRow.ended_at.is_(None), *chosen).values(ended_at=(at := now())))
    return at
