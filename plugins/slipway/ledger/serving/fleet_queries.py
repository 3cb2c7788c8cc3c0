"""The fleet by service, with the GPU time that sharing and sleeping have saved."""

from datetime import timedelta

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from slipway.accounts.usage import Span
from slipway.ledger.accounts import billing
from slipway.ledger.accounts.quotas import gpus_per_replica
from slipway.ledger.database import Ledger, is_any
from slipway.ledger.serving.serving_queries import Hosting, read_wanted
from slipway.ledger.tables import CallRow, ChargeRow, PodRow, SubmissionRow, now
from slipway.serving.service import Member, RunningService
from slipway.settings import Settings


def running_services(ledger: Ledger) -> list[RunningService]:
    """Savings are against one replica of its own for each submission, always awake."""
    gpus = select(PodRow.submission_id, func.sum(PodRow.gpus)).filter_by(role="predictor", ended_at=None)
    services = read_wanted(ledger, None).services
    with ledger.reading() as db:
        held = dict(db.execute(gpus.group_by(PodRow.submission_id)).all())
        used = _seconds_used(db, [row for each in services for row in each.members])
        idle_since = now() - timedelta(seconds=Settings.load().idle_s)
        called = set(db.scalars(select(CallRow.submission_id).where(CallRow.last_at > idle_since).distinct()))
    return [_describe(each, called, held.get(str(each.ticket.submission_id), 0), *used[each.name]) for each in services]


def _seconds_used(db: Session, rows: list[SubmissionRow]) -> dict[str, tuple[float, float]]:
    """By service: what its members have paid since each was deployed, and what they would have paid unshared."""
    since = {row.id: row.deployed_at or row.created_at for row in rows}
    recent = [
        each._replace(span=Span(max(each.span.start, since[each.submission_id]), each.span.end))
        for each in billing.recent_charges(db, Settings.load(), PodRow.role == "predictor")
        if each.submission_id in since
    ]
    stored = select(ChargeRow.submission_id, func.sum(ChargeRow.seconds), func.sum(ChargeRow.unshared_seconds))
    stored = stored.join(SubmissionRow, SubmissionRow.id == ChargeRow.submission_id).where(
        is_any(SubmissionRow.id, since),
        ChargeRow.role == "predictor",
        ChargeRow.day >= func.date(func.timezone("UTC", SubmissionRow.deployed_at)),
    )
    lines = [(name, *seconds) for (name, *_), seconds in billing.daily_totals(recent).items()]
    service_of, used = {row.id: row.service_name for row in rows}, {row.service_name: (0.0, 0.0) for row in rows}
    for name, paid, unshared in (*lines, *db.execute(stored.group_by(ChargeRow.submission_id))):
        before = used[service_of[name]]
        used[service_of[name]] = before[0] + paid, before[1] + unshared
    return used


def _describe(hosting: Hosting, called: set[str], gpus_held: int, paid_s: float, awake_s: float) -> RunningService:
    service, rows = hosting.service, hosting.members
    always_s = sum(gpus_per_replica(row) * (now() - (row.deployed_at or now())).total_seconds() for row in rows)
    members = (
        Member(
            submission_id=row.id,
            submitted_by=row.submitted_by,
            owner=row.owner,
            deployed=row.should_serve,
            has_adapter=bool(row.plan and row.plan.has_adapter),
            keeps_awake=not row.may_sleep or row.id in called,
        )
        for row in rows
    )
    return RunningService(
        name=service.name,
        shared=bool(service.pool),
        repo=hosting.plan.build("model").repo,
        members=tuple(members),
        room=service.pool.room if service.pool else 1,
        health=service.health,
        may_sleep=hosting.may_sleep,
        wake_s=service.wake_s,
        gpus_held=gpus_held,
        gpu_seconds=round(paid_s, 1),
        saved_by_sharing_s=round(awake_s - paid_s, 1),
        saved_by_sleeping_s=round(max(0, always_s - awake_s), 1) if service.wake_s or hosting.may_sleep else 0,
    )
