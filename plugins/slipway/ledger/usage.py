"""Records how long pods held GPUs, and adds that up."""

from collections.abc import Sequence
from datetime import UTC, date, datetime, time
from typing import Any

from sqlalchemy import ColumnElement, DateTime, distinct, extract, func, literal_column, or_, select, true, update
from sqlalchemy.dialects.postgresql import insert
from sqlalchemy.orm import Session

from slipway.core.usage import GpuSeconds, Period, PodLifetime, Usage
from slipway.ledger.database import BATCH, Ledger
from slipway.ledger.tables import PodRow, SubmissionRow, now


def record_pods(ledger: Ledger, pods: Sequence[PodLifetime], listed_at: datetime, submission_id: str | None) -> None:
    """`pods` are all that existed at `listed_at`, of one submission or of all.

    One that has vanished is taken to have ended halfway between then and when it was last seen.
    """
    for start in range(0, len(pods), BATCH):
        with ledger.writing() as db:
            for pod in pods[start : start + BATCH]:
                _record(db, pod, listed_at)
    vanished = update(PodRow).where(PodRow.ended_at.is_(None), PodRow.seen_at < listed_at)
    vanished = vanished.filter_by(submission_id=submission_id) if submission_id else vanished
    with ledger.writing() as db:
        halfway = PodRow.seen_at + (listed_at - PodRow.seen_at).self_group().op("/")(2)
        db.execute(vanished.values(ended_at=halfway), execution_options={"synchronize_session": False})


def _record(db: Session, pod: PodLifetime, seen_at: datetime) -> None:
    if charged := db.execute(select(SubmissionRow.developer_uid).filter_by(id=pod.submission_id)).first():
        new = insert(PodRow).values(**pod._asdict(), developer_uid=charged.developer_uid, seen_at=seen_at)
        changes = {"seen_at": seen_at, "ended_at": pod.ended_at}
        # An older listing that arrives late must not bring a pod back to life.
        is_newer = func.greatest(PodRow.seen_at, PodRow.ended_at) < seen_at
        db.execute(new.on_conflict_do_update(index_elements=[PodRow.uid], set_=changes, where=is_newer))


def gpu_seconds(db: Session, submission_id: str) -> GpuSeconds:
    sums = _sums(PodRow.started_at.expression, func.coalesce(PodRow.ended_at, now()))
    return _rounded(*db.execute(select(*sums).where(PodRow.submission_id == submission_id)).one())


def usage(ledger: Ledger, since: date, until: date, period: Period, developer: str | None = None) -> list[Usage]:
    """From the start of `since` to the end of `until`, in UTC. A pod is split among the periods that it spans."""
    first, last = datetime.combine(since, time.min, UTC), datetime.combine(until, time.max, UTC)
    start = func.timezone("UTC", func.greatest(PodRow.started_at, first))
    end = func.timezone("UTC", func.least(func.coalesce(PodRow.ended_at, now()), last))
    length = literal_column(f"interval '1 {Period(period)}'", DateTime)
    periods = func.generate_series(func.date_trunc(str(period), start), end, length).table_valued("begins")
    begins = (spanned := periods.render_derived().lateral()).c.begins
    sums = _sums(func.greatest(start, begins), func.least(end, begins.op("+")(length)))
    query = (
        select(PodRow.developer_uid, begins, func.count(distinct(PodRow.submission_id)), *sums)
        .join_from(PodRow, spanned, true())
        .where(or_(PodRow.ended_at.is_(None), PodRow.ended_at > first), start < end, begins < end)
        .group_by(PodRow.developer_uid, begins)
        .order_by(begins.desc(), PodRow.developer_uid)
    )
    with ledger.reading() as db:
        rows = db.execute(query.where(PodRow.developer_uid == developer) if developer else query)
        return [
            Usage(developer_uid=name, period=day.date(), submissions=count, gpu_seconds=_rounded(quantize, serve))
            for name, day, count, quantize, serve in rows
        ]


def _sums(start: ColumnElement[Any], end: ColumnElement[Any]) -> tuple[ColumnElement[Any], ColumnElement[Any]]:
    total = func.sum(PodRow.gpus * func.greatest(extract("epoch", end.op("-")(start).self_group()), 0))
    return total.filter(PodRow.role == "quantizer"), total.filter(PodRow.role == "predictor")


def _rounded(quantize: float | None, serve: float | None) -> GpuSeconds:
    return GpuSeconds(quantize=round(quantize or 0, 1), serve=round(serve or 0, 1))
