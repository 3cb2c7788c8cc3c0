"""Adds up GPU time and tokens."""

from datetime import UTC, date, datetime, time
from typing import Any

from sqlalchemy import ColumnElement, Date, DateTime, cast, distinct, extract, func, literal_column, or_, select, true
from sqlalchemy.orm import Session

from slipway.accounts.usage import GpuSeconds, Period, TokenUsage, Usage
from slipway.ledger.database import Ledger
from slipway.ledger.tables import KeyRow, PodRow, TokenRow, now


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


def _sums(start: ColumnElement[Any], end: ColumnElement[Any]) -> tuple[ColumnElement[Any], ColumnElement[Any]]:
    total = func.sum(PodRow.gpus * func.greatest(extract("epoch", end.op("-")(start).self_group()), 0))
    return total.filter(PodRow.role == "quantizer"), total.filter(PodRow.role == "predictor")


def _rounded(quantize: float | None, serve: float | None) -> GpuSeconds:
    return GpuSeconds(quantize=round(quantize or 0, 1), serve=round(serve or 0, 1))
