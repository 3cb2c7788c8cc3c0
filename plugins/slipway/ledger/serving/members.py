"""Which submissions a service has. Each function is part of its caller's transaction."""

import uuid
from datetime import timedelta

from sqlalchemy import func, select, update
from sqlalchemy.orm import Session

from slipway.ledger.submissions.build_queries import claimed_builds
from slipway.ledger.tables import ServiceRow, ShareRow, SubmissionRow, now
from slipway.planning.pool import Pool
from slipway.settings import Settings
from slipway.submission.status import LIVE

_CLOCK_SKEW = timedelta(minutes=1)  # A node may say that a pod began before it was asked for.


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
        _divide_cost(db, service)


def leave(db: Session, row: SubmissionRow) -> None:
    """The last to leave ends the service, and pays until its pods have gone."""
    if row.attached:
        row.attached = False
        if _attached(db, row.service):
            _divide_cost(db, row.service)
        else:
            row.service.attempt = None


def forget_if_ended(service: ServiceRow) -> None:
    if service.attempt is None:
        service.url = service.health = None


def _attached(db: Session, service: ServiceRow) -> list[SubmissionRow]:
    return list(db.scalars(select(SubmissionRow).filter_by(service_name=service.name, attached=True)))


def _divide_cost(db: Session, service: ServiceRow) -> None:
    """Equally, among those that are attached."""
    if service.pool:
        at, sharing = now(), _attached(db, service)
        running = update(ShareRow).filter_by(service_name=service.name, ended_at=None)
        is_first = not db.scalars(running.values(ended_at=at).returning(ShareRow.id)).all()
        common = {"service_name": service.name, "share": 1 / len(sharing), "began_at": at - is_first * _CLOCK_SKEW}
        db.add_all(ShareRow(submission_id=row.id, developer_uid=row.developer_uid, **common) for row in sharing)
