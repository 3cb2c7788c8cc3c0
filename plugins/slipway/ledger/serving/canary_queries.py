"""Reads a canary, and what the gateway has counted for it."""

from collections import Counter

from sqlalchemy import select
from sqlalchemy.orm import Session

from slipway.ledger.database import Ledger
from slipway.ledger.runs.tickets import require_found
from slipway.ledger.serving import thumbs
from slipway.ledger.tables import CanaryCountRow, CanaryRow, RunRow, now
from slipway.serving.canary import Canary, CanaryState, Sides, Step, next_step, over_time
from slipway.serving.canary_counts import Counts, Observation
from slipway.settings import Settings


def look(ledger: Ledger, run: int, settings: Settings) -> tuple[CanaryRow | None, Step | None]:
    """That run's canary, and the step that is due if it is running."""
    with ledger.reading() as db:
        if not ((canary := db.get(CanaryRow, run)) and canary.state is CanaryState.RUNNING):
            return canary, None
        for name in (canary.candidate, canary.incumbent):
            if not require_found(db, name).should_serve:
                return canary, Step(state=CanaryState.CANCELLED, reason=f"{name} was ended.")
        observations = _observations(db, run)
    return canary, next_step(observations, canary.weight, canary.weight_since, canary.deadline, now(), settings)


def running(ledger: Ledger) -> list[tuple[CanaryRow, RunRow]]:
    with ledger.reading() as db:
        found = db.execute(select(CanaryRow, RunRow).join(RunRow).where(CanaryRow.state == CanaryState.RUNNING))
        return [(canary, run) for canary, run in found]


def latest(db: Session, name: str) -> Canary | None:
    if not (row := db.scalar(select(CanaryRow).filter_by(name=name).order_by(CanaryRow.started_at.desc()).limit(1))):
        return None
    observations = _observations(db, row.run)
    measured = {"totals": Sides.of(observations, now()), "points": over_time(observations)}
    return Canary.model_validate(vars(row) | measured)


def _observations(db: Session, run: int) -> list[Observation]:
    rows = db.scalars(select(CanaryCountRow).filter_by(canary=run).order_by(*CanaryCountRow.__table__.primary_key))
    counted = [Observation(row.at, row.is_candidate, _counts(row)) for row in rows]
    return sorted(counted + thumbs.of_canary(db, run), key=lambda each: each.at)


def _counts(row: CanaryCountRow) -> Counts:
    return Counts(row.requests, row.failed, row.empty, row.cut_off, Counter(row.latencies))
