"""Reads runs, and the webhooks that wait to be delivered."""

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from slipway.core.dags import DEPLOY_DAG
from slipway.ledger.database import Ledger
from slipway.ledger.runs.tickets import find_run
from slipway.ledger.tables import RunRow, TryRow, WebhookRow
from slipway.reports.report import Report


def last_try(db: Session, run: RunRow) -> TryRow | None:
    return db.scalar(select(TryRow).filter_by(run=run.id).order_by(TryRow.number.desc()).limit(1))


def run_row(ledger: Ledger, run_id: str, dag_id: str | None = None) -> RunRow | None:
    with ledger.reading() as db:
        return find_run(db, run_id, dag_id)


def recent_refusals(ledger: Ledger, limit: int, developer: str | None) -> list[RunRow]:
    """Runs that were refused before they had an id."""
    refused = select(RunRow).filter_by(dag_id=DEPLOY_DAG, submission_id=None).where(RunRow.failure.is_not(None))
    refused = refused.filter_by(developer_uid=developer) if developer else refused
    with ledger.reading() as db:
        return list(db.scalars(refused.order_by(RunRow.id.desc()).limit(limit)))


_BATCH = 500


def waiting(ledger: Ledger, about: Report | None = None) -> list[WebhookRow]:
    """Those of one report's submission or refused run, oldest first. Without a report, a batch of all."""
    if about is None:
        # Those that keep being refused go last, so that they cannot crowd out the others.
        query = select(WebhookRow).order_by(WebhookRow.failures)
    elif about.submission_id:
        query = select(WebhookRow).filter_by(submission_id=about.submission_id)
    else:
        query = select(WebhookRow).filter_by(run_id=about.run_id)
    with ledger.reading() as db:
        return list(db.scalars(query.order_by(WebhookRow.number).limit(_BATCH)))


def count_waiting(ledger: Ledger) -> int:
    with ledger.reading() as db:
        return db.scalars(select(func.count()).select_from(WebhookRow)).one()
