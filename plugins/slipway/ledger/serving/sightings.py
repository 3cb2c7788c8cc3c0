"""Records what was seen of services and endpoints. A look that is out of date by now changes nothing."""

from collections.abc import Collection, Sequence
from datetime import datetime

from sqlalchemy import or_, update

from slipway.ledger.database import BATCH, Ledger, is_any
from slipway.ledger.tables import EndpointRow, ServiceRow, SubmissionRow
from slipway.serving.service import Health


def record_services(ledger: Ledger, seen: Sequence[tuple[SubmissionRow, Health, str | None]], at: datetime) -> None:
    """Each with its health and its address. A service keeps its last address while it is not ready."""
    is_newer = or_(ServiceRow.seen_at.is_(None), ServiceRow.seen_at < at)
    for start in range(0, len(seen), BATCH):
        with ledger.writing() as db:
            for row, health, url in seen[start : start + BATCH]:
                values: dict[str, object] = {"seen_at": at, "health": health if row.should_serve else None}
                values |= {"url": url, "health_alerted": False} if health.ready else {}
                unchanged = update(ServiceRow).filter_by(name=row.service_name, attempt=row.service.attempt)
                db.execute(unchanged.where(is_newer).values(values))


def record_endpoint(ledger: Ledger, seen: EndpointRow, url: str | None) -> None:
    """For one whose Service is as the ledger says."""
    with ledger.writing() as db:
        unchanged = update(EndpointRow).filter_by(name=seen.name, generation=seen.generation)
        db.execute(unchanged.values(applied_generation=seen.generation, url=url))


def record_alerted(ledger: Ledger, service_names: Collection[str]) -> None:
    with ledger.writing() as db:
        db.execute(update(ServiceRow).where(is_any(ServiceRow.name, service_names)).values(health_alerted=True))
