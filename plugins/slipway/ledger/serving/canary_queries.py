"""Reads a canary, and what the gateway has counted for it."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from slipway.ledger.database import Ledger
from slipway.ledger.runs.tickets import require_found
from slipway.ledger.serving import thumbs
from slipway.ledger.tables import CanaryRow, ConversationRow, RunRow, now
from slipway.serving.canary import Canary, CanaryState, CanaryStep, Traffic, describe_progress, next_step
from slipway.serving.canary_evidence import Observation
from slipway.settings import Settings


def look(ledger: Ledger, run: int, settings: Settings) -> tuple[CanaryRow | None, CanaryStep | None]:
    """That run's canary, and the step that is due if it is running."""
    with ledger.reading() as db:
        if not ((canary := db.get(CanaryRow, run)) and canary.state is CanaryState.RUNNING):
            return canary, None
        for name in (canary.candidate, canary.incumbent):
            if not require_found(db, name).should_serve:
                return canary, CanaryStep(state=CanaryState.CANCELLED, reason=f"{name} was ended.")
        observations = _observations(db, run)
    return canary, next_step(observations, canary.weight, canary.weight_since, canary.deadline, now(), settings)


def had_canary(ledger: Ledger, run_id: str) -> bool:
    with ledger.reading() as db:
        return db.scalar(select(CanaryRow.run).join(RunRow).where(RunRow.run_id == run_id).limit(1)) is not None


def running(ledger: Ledger) -> list[tuple[CanaryRow, RunRow]]:
    with ledger.reading() as db:
        found = db.execute(select(CanaryRow, RunRow).join(RunRow).where(CanaryRow.state == CanaryState.RUNNING))
        return [(canary, run) for canary, run in found]


def latest(db: Session, name: str) -> Canary | None:
    if not (row := db.scalar(select(CanaryRow).filter_by(name=name).order_by(CanaryRow.started_at.desc()).limit(1))):
        return None
    if row.state is not CanaryState.RUNNING:
        return Canary.model_validate(vars(row) | dict(traffic_of(db, row)))
    observations = _observations(db, row.run)
    progress = describe_progress(observations, row.weight, row.weight_since, now(), Settings.load())
    return Canary.model_validate(vars(row) | dict(Traffic.of(observations, now())) | {"progress": progress})


def traffic_of(db: Session, row: CanaryRow) -> Traffic:
    return row.traffic or Traffic.of(_observations(db, row.run), now())


def _observations(db: Session, run: int) -> list[Observation]:
    columns = (getattr(ConversationRow, name) for name in Observation._fields if hasattr(ConversationRow, name))
    counted = [Observation(*row) for row in db.execute(select(*columns).filter_by(canary=run))]
    return counted + thumbs.of_canary(db, run)
