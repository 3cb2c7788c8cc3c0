"""What the gateway has counted. Each write can be repeated, and needs no lock."""

import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from sqlalchemy import func, update
from sqlalchemy.dialects.postgresql import insert
from sqlalchemy.orm import Session

from slipway.ledger.database import Ledger
from slipway.ledger.tables import Base, CallRow, ConversationRow, KeyRow, ServiceRow, TokenRow

Rows = Sequence[Mapping[str, Any]]


class Counts(NamedTuple):
    tokens: Rows
    """One process's running totals."""
    conversations: Rows
    calls: Rows
    used_keys: Collection[int]


def record(ledger: Ledger, counts: Counts, at: datetime) -> None:
    """A repeat counts a canary's `requests` twice, which nothing is decided by."""
    with ledger.writing_own_rows() as db:
        _put(db, TokenRow, counts.tokens)
        _put(db, ConversationRow, counts.conversations, requests=operator.add, at=func.least)
        _put(db, CallRow, counts.calls, first_at=func.least)
    for key_id in counts.used_keys:  # One at a time, so that it cannot deadlock with a transfer.
        with ledger.writing_own_rows() as db:
            db.execute(update(KeyRow).filter_by(id=key_id).values(last_used_at=func.greatest(KeyRow.last_used_at, at)))


def record_wake(ledger: Ledger, service_name: str, seconds: float) -> None:
    with ledger.writing_own_rows() as db:
        db.execute(update(ServiceRow).filter_by(name=service_name).values(wake_s=round(seconds, 1)))


def _put(db: Session, table: type[Base], rows: Rows, **merges: Callable[[Any, Any], Any]) -> None:
    """Where a row exists, each column keeps the greater value, unless `merges` says otherwise."""
    if rows:
        new, keys = insert(table), [column.name for column in table.__table__.primary_key]
        values = {
            name: merges.get(name, func.greatest)(getattr(table, name), new.excluded[name])
            for name in rows[0]
            if name not in keys
        }
        in_order = sorted(rows, key=operator.itemgetter(*keys))  # Or two pods could deadlock.
        db.execute(new.on_conflict_do_update(index_elements=keys, set_=values), in_order)
