"""Records what was seen of services and endpoints. A look that is out of date by now changes nothing."""

from collections.abc import Collection, Sequence
from datetime import datetime
from typing import NamedTuple

from sqlalchemy import or_, update

from slipway.ledger.database import BATCH, Ledger, is_any
from slipway.ledger.tables import EndpointRow, ServiceRow
from slipway.serving.service import Health


class Sighting(NamedTuple):
    service: ServiceRow
    """As it was asked for at the time."""
    ready_replicas: int
    health: Health | None
    """None until its submission is deployed."""
    url: str | None = None


def record_services(ledger: Ledger, sightings: Sequence[Sighting], at: datetime) -> None:
    """A service keeps its last address while it is not ready."""
    is_newer = or_(ServiceRow.seen_at.is_(None), ServiceRow.seen_at < at)
    for start in range(0, len(sightings), BATCH):
        with ledger.writing() as db:
            for service, ready_replicas, health, url in sightings[start : start + BATCH]:
                values: dict[str, object] = {"seen_at": at, "ready_replicas": ready_replicas, "health": health}
                if ready_replicas:
                    values |= {"url": url or ServiceRow.url, "health_alerted": False}
                unchanged = update(ServiceRow).filter_by(name=service.name, attempt=service.attempt)
                db.execute(unchanged.where(is_newer).values(values))


def record_endpoint(ledger: Ledger, seen: EndpointRow, url: str | None) -> None:
    """For one whose Service is as the ledger says."""
    with ledger.writing() as db:
        unchanged = update(EndpointRow).filter_by(name=seen.name, generation=seen.generation)
        db.execute(unchanged.values(applied_generation=seen.generation, url=url))


def record_alerted(ledger: Ledger, service_names: Collection[str]) -> None:
    with ledger.writing() as db:
        db.execute(update(ServiceRow).where(is_any(ServiceRow.name, service_names)).values(health_alerted=True))
