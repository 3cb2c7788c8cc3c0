"""Adds up GPU time and tokens."""

from datetime import UTC, date, datetime, time
from typing import Any

from sqlalchemy import (
    ColumnElement,
    Date,
    DateTime,
    Subquery,
    cast,
    distinct,
    extract,
    func,
    literal,
    literal_column,
    or_,
    select,
    true,
    union_all,
)
from sqlalchemy.orm import Session

from slipway.accounts.usage import GpuSeconds, Period, TokenUsage, Usage
from slipway.ledger.database import Ledger
from slipway.ledger.tables import KeyRow, PodRow, ShareRow, TokenRow, now


def billed_time() -> Subquery:
    """Who pays for each stretch of each pod's life, and for which `share` of its GPUs. An open one has no end."""
    pod, part = PodRow, ShareRow
    own = select(pod.submission_id, pod.developer_uid, pod.role, pod.gpus, literal(1.0).label("share"))
    own = own.add_columns(pod.started_at, pod.ended_at).where(~pod.is_shared)
    shared = select(part.submission_id, part.developer_uid, pod.role, pod.gpus, part.share)
    shared = shared.add_columns(func.greatest(pod.started_at, part.began_at), func.least(pod.ended_at, part.ended_at))
    return union_all(own, shared.join_from(part, pod, pod.submission_id == part.service_name)).subquery()


def seconds_between(start: ColumnElement[Any], end: ColumnElement[Any]) -> ColumnElement[Any]:
    return func.greatest(extract("epoch", end.op("-")(start).self_group()), 0)


def gpu_seconds(db: Session, submission_id: str) -> GpuSeconds:
    billed = billed_time()
    sums = _sums(billed, billed.c.started_at, func.coalesce(billed.c.ended_at, now()))
    return _rounded(*db.execute(select(*sums).where(billed.c.submission_id == submission_id)).one())


def usage(ledger: Ledger, since: date, until: date, period: Period, developer: str | None = None) -> list[Usage]:
    """From the start of `since` to the end of `until`, in UTC. A pod is split among the periods that it spans."""
    first, last = datetime.combine(since, time.min, UTC), datetime.combine(until, time.max, UTC)
    pod = (billed := billed_time()).c
    start = func.timezone("UTC", func.greatest(pod.started_at, first))
    end = func.timezone("UTC", func.least(func.coalesce(pod.ended_at, now()), last))
    length = literal_column(f"interval '1 {Period(period)}'", DateTime)
    periods = func.generate_series(func.date_trunc(str(period), start), end, length).table_valued("begins")
    begins = (spanned := periods.render_derived().lateral()).c.begins
    sums = _sums(billed, func.greatest(start, begins), func.least(end, begins.op("+")(length)))
    query = (
        select(pod.developer_uid, begins, func.count(distinct(pod.submission_id)), *sums)
        .join_from(billed, spanned, true())
        .where(or_(pod.ended_at.is_(None), pod.ended_at > first), start < end, begins < end)
        .group_by(pod.developer_uid, begins)
        .order_by(begins.desc(), (func.coalesce(sums[0], 0) + func.coalesce(sums[1], 0)).desc(), pod.developer_uid)
    )
    with ledger.reading() as db:
        rows = db.execute(query.where(func.lower(pod.developer_uid) == func.lower(developer)) if developer else query)
        return [
            Usage(developer_uid=name, period=day.date(), submissions=count, gpu_seconds=_rounded(quantize, serve))
            for name, day, count, quantize, serve in rows
        ]


def tokens(ledger: Ledger, since: date, until: date, period: Period, owner: str | None = None) -> list[TokenUsage]:
    """Keys of one owner and name count as one, so a key that was replaced keeps its line."""
    begins = cast(func.date_trunc(literal_column(f"'{Period(period)}'"), cast(TokenRow.day, DateTime)), Date)
    named = KeyRow.name.label("key"), KeyRow.owner, TokenRow.model, begins.label("period")
    sums = (
        func.sum(each).label(each.key) for each in (TokenRow.requests, TokenRow.input_tokens, TokenRow.output_tokens)
    )
    query = (
        select(*named, *sums)
        .outerjoin_from(TokenRow, KeyRow, KeyRow.id == TokenRow.key_id)
        .where(TokenRow.day.between(since, until))
        .group_by(*named)
        .order_by(begins.desc(), func.sum(TokenRow.input_tokens + TokenRow.output_tokens).desc(), *named[:3])
    )
    with ledger.reading() as db:
        rows = db.execute(query.where(func.lower(KeyRow.owner) == func.lower(owner)) if owner else query)
        return [TokenUsage(**row) for row in rows.mappings()]


def _sums(
    billed: Subquery, start: ColumnElement[Any], end: ColumnElement[Any]
) -> tuple[ColumnElement[Any], ColumnElement[Any]]:
    total = func.sum(billed.c.gpus * billed.c.share * seconds_between(start, end))
    return total.filter(billed.c.role == "quantizer"), total.filter(billed.c.role == "predictor")


def _rounded(quantize: float | None, serve: float | None) -> GpuSeconds:
    return GpuSeconds(quantize=round(quantize or 0, 1), serve=round(serve or 0, 1))
