"""Adds up GPU time and tokens."""

from collections import defaultdict
from datetime import date

from pydantic_core import to_jsonable_python
from sqlalchemy import (
    JSON,
    ColumnElement,
    Date,
    DateTime,
    Subquery,
    cast,
    column,
    distinct,
    func,
    literal,
    literal_column,
    select,
    union_all,
)
from sqlalchemy.orm import InstrumentedAttribute, Session

from slipway.accounts.rights import Rights
from slipway.accounts.usage import GpuSeconds, Period, TokenUsage, Usage
from slipway.ledger.accounts import billing
from slipway.ledger.database import Ledger, is_any
from slipway.ledger.tables import ChargeRow, EndpointRow, KeyRow, PodRow, StayRow, TokenRow
from slipway.settings import Settings


def gpu_seconds(db: Session, submission_id: str) -> GpuSeconds:
    stored = select(ChargeRow.role, func.sum(ChargeRow.seconds)).filter_by(submission_id=submission_id)
    totals = defaultdict(float, db.execute(stored.group_by(ChargeRow.role)).all())
    unbilled = select(PodRow.submission_id).where(~PodRow.is_billed, PodRow.is_shared).distinct().subquery()
    stay = select(StayRow.id).filter_by(submission_id=submission_id, service_name=unbilled.c.submission_id).limit(1)
    services = db.scalars(select(unbilled).where(stay.scalar_subquery().is_not(None)))
    recent = billing.recent_charges(db, Settings.load(), is_any(PodRow.submission_id, [submission_id, *services]))
    for (name, _, _, role), (seconds, _) in billing.daily_totals(recent).items():
        totals[role] += seconds if name == submission_id else 0
    return _rounded(totals["quantizer"], totals["predictor"])


def usage(ledger: Ledger, since: date, until: date, period: Period, developer: str | None = None) -> list[Usage]:
    """From the start of `since` to the end of `until`, in UTC."""
    with ledger.reading() as db:
        charge = _all_charges(db).c
        begins, total = _start_of(period, charge.day), func.sum(charge.seconds)
        by_role = (total.filter(charge.role == role) for role in ("quantizer", "predictor"))
        query = (
            select(charge.developer_uid, begins, func.count(distinct(charge.submission_id)), *by_role)
            .where(charge.day.between(since, until))
            .group_by(charge.developer_uid, begins)
            .order_by(begins.desc(), total.desc(), charge.developer_uid)
        )
        rows = db.execute(
            query.where(func.lower(charge.developer_uid) == func.lower(developer)) if developer else query
        )
        return [
            Usage(developer_uid=name or None, period=day, submissions=count, gpu_seconds=_rounded(quantize, serve))
            for name, day, count, quantize, serve in rows
        ]


def _all_charges(db: Session) -> Subquery:
    """The stored ones, and the recent ones as one JSON parameter."""
    stored = ChargeRow.submission_id, ChargeRow.day, ChargeRow.developer_uid, ChargeRow.role, ChargeRow.seconds
    totals = billing.daily_totals(billing.recent_charges(db, Settings.load()))
    rows = [dict(zip((each.key for each in stored), (*key, paid), strict=True)) for key, (paid, _) in totals.items()]
    recent = func.json_to_recordset(literal(to_jsonable_python(rows), JSON))
    typed = recent.table_valued(*(column(each.key, each.type) for each in stored)).render_derived(with_types=True)
    return union_all(select(*stored), select(typed)).subquery()


def _start_of(period: Period, day: ColumnElement[date] | InstrumentedAttribute[date]) -> ColumnElement[date]:
    return cast(func.date_trunc(literal_column(f"'{Period(period)}'"), cast(day, DateTime)), Date)


def tokens(
    ledger: Ledger, reader: Rights, since: date, until: date, period: Period, owner: str | None = None
) -> list[TokenUsage]:
    """Of the reader's keys, and of calls without a key to the reader's endpoints.

    Keys of one owner and name count as one, so a key that was replaced keeps its line.
    """
    begins = _start_of(period, TokenRow.day)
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
    if not reader.is_admin:
        endpoints = select(EndpointRow.name).where(EndpointRow.owner.in_(reader.owners))
        query = query.where(KeyRow.owner.in_(reader.owners) | (KeyRow.id.is_(None) & TokenRow.model.in_(endpoints)))
    with ledger.reading() as db:
        rows = db.execute(query.where(func.lower(KeyRow.owner) == func.lower(owner)) if owner else query)
        return [TokenUsage(**row) for row in rows.mappings()]


def _rounded(quantize: float | None, serve: float | None) -> GpuSeconds:
    return GpuSeconds(quantize=round(quantize or 0, 1), serve=round(serve or 0, 1))
