"""What the gateway has counted.

Each of its processes writes its own totals in rows of its own. So a write can be repeated, and needs no lock.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from sqlalchemy import update
from sqlalchemy.dialects.postgresql import insert
from sqlalchemy.orm import Session

from slipway.ledger.database import Ledger
from slipway.ledger.tables import Base, CanaryCountRow, ServiceRow, TokenRow

Rows = Sequence[Mapping[str, Any]]


def record(ledger: Ledger, tokens: Rows, canary_counts: Rows) -> None:
    with ledger.writing_own_rows() as db:
        _put(db, TokenRow, tokens)
        _put(db, CanaryCountRow, canary_counts)


def record_wake(ledger: Ledger, service_name: str, seconds: float) -> None:
    with ledger.writing_own_rows() as db:
        db.execute(update(ServiceRow).filter_by(name=service_name).values(wake_s=round(seconds, 1)))


def _put(db: Session, table: type[Base], rows: Rows) -> None:
    if rows:
        new, keys = insert(table), [column.name for column in table.__table__.primary_key]
        values = {name: new.excluded[name] for name in rows[0] if name not in keys}
        db.execute(new.on_conflict_do_update(index_elements=keys, set_=values), rows)
