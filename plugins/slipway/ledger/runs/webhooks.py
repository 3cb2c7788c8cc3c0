"""The outbox of webhooks. One is stored in the transaction that makes a status final, and removed once delivered."""

import hashlib

from sqlalchemy import delete, update
from sqlalchemy.dialects.postgresql import insert
from sqlalchemy.orm import Session

from slipway.ledger.database import Ledger
from slipway.ledger.tables import WebhookRow
from slipway.reports.report import Report


def message_id(report: Report, occasion: str = "") -> str:
    """The same for every delivery of one change of status, so that a receiver can drop repeats."""
    change = f"{report.history[-1].model_dump_json()}{report.submission_id}{occasion}"
    return f"msg_{hashlib.sha256(change.encode()).hexdigest()[:32]}"


def enqueue(db: Session, report: Report, occasion: str = "") -> None:
    """`occasion` tells apart what is worth a webhook without changing the status."""
    about = {"submission_id": report.submission_id, "run_id": report.run_id}
    row = insert(WebhookRow).values(id=message_id(report, occasion), body=report.model_dump_json(), **about)
    db.execute(row.on_conflict_do_nothing())


def record_delivery(ledger: Ledger, webhook: WebhookRow, *, delivered: bool) -> None:
    failed = update(WebhookRow).values(failures=WebhookRow.failures + 1)
    with ledger.writing() as db:
        db.execute((delete(WebhookRow) if delivered else failed).where(WebhookRow.id == webhook.id))
