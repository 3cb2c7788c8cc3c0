"""Which endpoints keep text, where each kept conversation is, and until when."""

from collections.abc import Sequence
from datetime import datetime, timedelta

from sqlalchemy import ColumnElement, delete, func, select, update
from sqlalchemy.dialects.postgresql import insert
from sqlalchemy.orm import Session

from slipway.accounts.rights import Rights
from slipway.core.errors import RefusalError, not_found
from slipway.ledger.database import Ledger, is_any
from slipway.ledger.tables import EndpointRow, TextRow, now
from slipway.serving.kept_text import TextRule

_TIME_TO_ARRIVE = timedelta(minutes=10)
"""From a row to its object. Until then the row outlasts a deletion, so that the next sweep deletes it again."""


def set_rule(ledger: Ledger, name: str, rule: TextRule | None, rights: Rights) -> None:
    """An admin may turn it off, but not on."""
    with ledger.writing() as db:
        if not ((endpoint := db.get(EndpointRow, name)) and endpoint.submission_id):
            raise not_found(f"endpoint {name}", "Check it with `slipway endpoints`.")
        if not (endpoint.owner in rights.owners or (rights.is_admin and rule is None)):
            raise RefusalError(403, f"Only its owner decides what text {name} keeps.", "Ask its owner.")
        apply_rule(db, endpoint, rule)


def apply_rule(db: Session, endpoint: EndpointRow, rule: TextRule | None) -> None:
    """What was kept before stays no longer than the new rule allows."""
    if endpoint.text or rule:
        endpoint.text = rule
        db.execute(select(func.pg_advisory_xact_lock(*_lock_of(endpoint.name))))  # For a `begin_keeping` under way.
        latest = TextRow.kept_at + timedelta(days=rule.days) if rule else now()
        rows = update(TextRow).filter_by(endpoint=endpoint.name)
        db.execute(rows.values(expires_at=func.least(TextRow.expires_at, latest)))


def begin_keeping(ledger: Ledger, request_id: str, name: str, since: datetime, uri: str) -> bool:
    """Call it before writing to S3. False if the endpoint that was made at `since` no longer keeps text."""
    with ledger.writing_own_rows() as db:
        # A lock on the row would need the right to change endpoints, which the gateway lacks.
        db.execute(select(func.pg_advisory_xact_lock_shared(*_lock_of(name))))
        if rule := db.scalar(select(EndpointRow.text).filter_by(name=name, created_at=since)):
            row = {"request_id": request_id, "endpoint": name, "uri": uri, "expires_at": now() + timedelta(rule.days)}
            db.execute(insert(TextRow).values(row).on_conflict_do_nothing())
    return bool(rule)


def _lock_of(endpoint: str) -> tuple[ColumnElement[int], ColumnElement[int]]:
    return func.hashtext(TextRow.__tablename__), func.hashtext(endpoint)


def require_own(ledger: Ledger, request_id: str, rights: Rights) -> tuple[TextRow, str]:
    """And its owner. Not even an admin may read another's."""
    with ledger.reading() as db:
        if not ((row := db.get(TextRow, request_id)) and row.expires_at > now()):
            raise not_kept()
        if (owner := db.get_one(EndpointRow, row.endpoint).owner) not in rights.owners:
            raise RefusalError(403, f"Only the owner of {row.endpoint} may read its text.", "Ask its owner.")
        return row, str(owner)


def not_kept() -> RefusalError:
    return RefusalError(404, "No text of that request is kept.", "For later ones, see `slipway keep-text`.")


def expired(ledger: Ledger, after: str, limit: int) -> Sequence[TextRow]:
    query = select(TextRow).where(TextRow.expires_at <= now(), TextRow.request_id > after)
    with ledger.reading() as db:
        return db.scalars(query.order_by(TextRow.request_id).limit(limit)).all()


def forget(ledger: Ledger, rows: Sequence[TextRow]) -> None:
    """Call it once they are gone from S3."""
    with ledger.writing_own_rows() as db:
        chosen = is_any(TextRow.request_id, [row.request_id for row in rows])
        db.execute(delete(TextRow).where(chosen, TextRow.kept_at < now() - _TIME_TO_ARRIVE))
