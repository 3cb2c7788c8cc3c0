"""The tokens with which Airflow calls services. They are derived from the installation's secret."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from slipway.ledger.database import Ledger
from slipway.ledger.tables import SecretRow, SubmissionRow
from slipway.serving.access import SUBMISSION, TOKEN, service_token


def secret(db: Session) -> str:
    return db.scalars(select(SecretRow.value)).one()


def headers_for(ledger: Ledger, row: SubmissionRow) -> dict[str, str]:
    """With which Airflow calls its service."""
    return {TOKEN: token_of(ledger, row.service_name), SUBMISSION: row.id}


def token_of(ledger: Ledger, service_name: str) -> str:
    with ledger.reading() as db:
        return service_token(secret(db), service_name)
