"""The fleet by service, with the GPU time that sharing and sleeping have saved."""

from sqlalchemy import func, select

from slipway.ledger.accounts.quotas import gpus_per_replica
from slipway.ledger.accounts.usage_queries import billed_time, seconds_between
from slipway.ledger.database import Ledger
from slipway.ledger.serving.serving_queries import Hosting, read_wanted
from slipway.ledger.tables import PodRow, SubmissionRow, now
from slipway.serving.service import Member, RunningService


def running_services(ledger: Ledger) -> list[RunningService]:
    """Savings are against one replica of its own for each submission, always awake."""
    billed, row = billed_time().c, SubmissionRow
    began, ended = func.greatest(billed.started_at, row.deployed_at), func.coalesce(billed.ended_at, now())
    whole = billed.gpus * seconds_between(began, ended)
    times = select(row.service_name, func.sum(whole * billed.share), func.sum(whole))
    times = times.where(billed.submission_id == row.id, billed.role == "predictor", row.attached)
    gpus = select(PodRow.submission_id, func.sum(PodRow.gpus)).filter_by(role="predictor", ended_at=None)
    with ledger.reading() as db:
        used = {name: (paid, float(awake)) for name, paid, awake in db.execute(times.group_by(row.service_name))}
        held = dict(db.execute(gpus.group_by(PodRow.submission_id)).all())
    return [
        _describe(each, held.get(str(each.ticket.submission_id), 0), *used.get(each.name, (0, 0)))
        for each in read_wanted(ledger, None).services
    ]


def _describe(hosting: Hosting, gpus_held: int, paid_s: float, awake_s: float) -> RunningService:
    service, rows = hosting.service, hosting.members
    always_s = sum(gpus_per_replica(row) * (now() - (row.deployed_at or now())).total_seconds() for row in rows)
    members = (
        Member(
            submission_id=row.id,
            submitted_by=row.submitted_by,
            deployed=row.should_serve,
            has_adapter=bool(row.plan and row.plan.has_adapter),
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
