"""Writes the record of requests, finds them, and keeps the record within its bounds."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from pydantic_core import to_json
from sqlalchemy import ColumnElement, Select, case, delete, func, literal_column, select, text, true
from sqlalchemy.orm import Session

from slipway.accounts.rights import Rights
from slipway.core.errors import RefusalError
from slipway.ledger.database import Ledger
from slipway.ledger.tables import EndpointRow, KeyRow, RequestMinuteRow, RequestRow, TextRow, ThumbRow, now
from slipway.serving.requests import RECORD_TIME, RecordedRequest, RequestFilters, TrafficPoint, bare_answer_id

_COLUMNS = ", ".join(column.name for column in RequestRow.__table__.columns if not column.primary_key)
# One parameter, since binding each value would hold up the gateway's event loop. A repeated batch counts once.
# Pods add to the same minutes, so they do it in one order.
_RECORD = text(f"""
    WITH new AS (
        INSERT INTO slipway_requests ({_COLUMNS})
        SELECT {_COLUMNS} FROM json_populate_recordset(NULL::slipway_requests, CAST(:rows AS json))
        ON CONFLICT DO NOTHING RETURNING *
    )
    INSERT INTO slipway_request_minutes AS total (endpoint, minute, submission_id, requests, failed, first_byte_s)
    SELECT endpoint, date_trunc('minute', at), coalesce(submission_id, ''), count(*),
        count(*) FILTER (WHERE status >= 400), coalesce(sum(first_byte_s) FILTER (WHERE status < 400), 0)
    FROM new WHERE endpoint IS NOT NULL GROUP BY 1, 2, 3 ORDER BY 1, 2, 3
    ON CONFLICT (endpoint, minute, submission_id) DO UPDATE SET requests = total.requests + excluded.requests,
        failed = total.failed + excluded.failed, first_byte_s = total.first_byte_s + excluded.first_byte_s
""")
_DELETED_AT_ONCE = 50_000
_POINTS = 60


def record(ledger: Ledger, rows: Sequence[dict[str, Any]]) -> None:
    with ledger.writing_own_rows() as db:
        db.execute(_RECORD, {"rows": to_json(rows).decode()})


def find(ledger: Ledger, given_id: str, rights: Rights) -> RecordedRequest:
    """For the owner of what was called, or of the key that called it."""
    row, given_id = RequestRow, given_id.strip()
    is_it = row.id == given_id if given_id.startswith("req_") else row.answer_id == bare_answer_id(given_id)
    has_endpoint = select(EndpointRow.name).where(
        EndpointRow.name == row.endpoint, EndpointRow.owner.in_(rights.owners), EndpointRow.created_at <= row.at
    )
    is_theirs = row.owner.in_(rights.owners) | KeyRow.owner.in_(rights.owners) | has_endpoint.exists()
    with ledger.reading() as db:
        if given_id.isprintable() and (
            found := _read(db, _joined().where(is_it, true() if rights.is_admin else is_theirs))
        ):
            return found[0]
    remedy = "Give an answer's `id` or its x-request-id. A request is recorded within seconds, and kept for a week."
    raise RefusalError(404, "There is no such request to a model of yours, or with a key of yours.", remedy)


def list_requests(ledger: Ledger, by: RequestFilters, rights: Rights) -> list[RecordedRequest]:
    """Newest first."""
    row = RequestRow
    query = _joined().where(row.at >= now() - min(by.since or RECORD_TIME, RECORD_TIME))
    for is_asked, condition in (
        (by.endpoint, row.endpoint == by.endpoint),
        (by.failed, row.status >= literal_column("400")),
        (by.disliked, ThumbRow.disliked_at.is_not(None)),
    ):
        query = query.where(condition) if is_asked else query
    query = (query.where(row.at < by.before) if by.before else query).order_by(row.at.desc()).limit(by.limit)
    with ledger.reading() as db:
        found = [each for whose in _visible(db, by.endpoint, rights) for each in _read(db, query.where(whose))]
    return sorted(found, key=lambda each: each.at, reverse=True)[: by.limit]


def _visible(db: Session, name: str | None, rights: Rights) -> list[ColumnElement[bool]]:
    """Each is asked for by itself, so that it can follow an index."""
    if rights.is_admin:
        return [true()]
    if not ((endpoint := name and db.get(EndpointRow, name)) and endpoint.submission_id):
        return [RequestRow.owner == owner for owner in rights.owners]
    if endpoint.owner not in rights.owners:
        raise RefusalError(403, f"{name} is not yours, so you may not see its requests.", "Ask its owner.")
    return [RequestRow.at >= endpoint.created_at]  # An earlier one of that name may have been another's.


def _joined() -> Select[Any]:
    row = RequestRow
    joined: dict[str, Any] = {
        "key": KeyRow.name,
        "rating": case((ThumbRow.is_up, "up"), (~ThumbRow.is_up, "down")),
        "comment": ThumbRow.comment,
        "has_text": select(TextRow.uri)
        .where(TextRow.request_id == row.id, TextRow.expires_at > now())
        .limit(1)
        .scalar_subquery()
        .is_not(None),
    }
    columns = (
        (joined[name] if name in joined else getattr(row, name)).label(name) for name in RecordedRequest.model_fields
    )
    query = select(*columns).select_from(row).outerjoin(KeyRow, KeyRow.id == row.key_id)
    return query.outerjoin(ThumbRow, ThumbRow.id == row.answer_id)


def _read(db: Session, query: Select[Any]) -> list[RecordedRequest]:
    return [RecordedRequest.model_validate(dict(each)) for each in db.execute(query).mappings()]


def traffic(ledger: Ledger, name: str, span: timedelta) -> list[TrafficPoint]:
    """Oldest first."""
    row, minutes = RequestMinuteRow, max(1, round(span / _POINTS / timedelta(minutes=1)))
    stretch = func.to_timestamp(func.floor(func.extract("epoch", row.minute) / (60 * minutes)) * (60 * minutes)).label(
        "at"
    )
    made_at = select(func.date_trunc("minute", EndpointRow.created_at)).filter_by(name=name).scalar_subquery()
    sums = func.sum(row.requests), func.sum(row.failed), func.sum(row.first_byte_s)
    query = select(row.submission_id, stretch, *sums).where(
        row.endpoint == name, row.minute >= func.greatest(now() - span, made_at)
    )
    with ledger.reading() as db:
        found = db.execute(query.group_by(row.submission_id, stretch).order_by(stretch)).all()
    return [
        TrafficPoint(
            version,
            at,
            int(count) / minutes,
            float(failed / count),
            seconds / int(count - failed) if count > failed else None,
        )
        for version, at, count, failed, seconds in found
    ]


def trim(ledger: Ledger, most: int) -> None:
    row, oldest = RequestRow, now() - RECORD_TIME
    with ledger.writing_own_rows() as db:
        db.execute(delete(RequestMinuteRow).where(RequestMinuteRow.minute < oldest))
        last = db.scalar(select(func.max(row.number))) or 0
    for is_past in (row.at < oldest, row.number <= last - most):
        some = func.array(select(row.number).where(is_past).limit(_DELETED_AT_ONCE).scalar_subquery())
        deleted = _DELETED_AT_ONCE
        while deleted == _DELETED_AT_ONCE:
            with ledger.writing_own_rows() as db:
                deleted = db.connection().execute(delete(row).where(row.number == func.any(some))).rowcount
