"""What the sweeper reads from the ledger."""

from collections.abc import Collection
from dataclasses import dataclass

from sqlalchemy import or_, select
from sqlalchemy.orm import defer

from slipway.ledger.database import Ledger, is_any
from slipway.ledger.tables import BuildRow, BuildState, RunRow, ServiceRow, SubmissionRow, TargetRow
from slipway.submission.status import Status


@dataclass(frozen=True)
class Snapshot:
    open: list[tuple[SubmissionRow, RunRow]]
    """Every submission that may have something running or expiring, with its current run."""
    builds: list[BuildRow]
    """The builds that are being built or deleted, and those whose URIs were given."""
    promoted: set[str]
    """The submissions that endpoints lead to."""


def take_snapshot(ledger: Ledger, build_uris: Collection[str]) -> Snapshot:
    is_open = or_(SubmissionRow.status.not_in((Status.INACTIVE, Status.TORNDOWN)), SubmissionRow.closing.is_not(None))
    in_flux = BuildRow.state.in_((BuildState.BUILDING, BuildState.DELETING))
    with ledger.reading() as db:
        rows = db.execute(
            select(SubmissionRow, RunRow).join(RunRow, RunRow.id == SubmissionRow.current_run).where(is_open)
        )
        builds = (
            select(BuildRow)
            .options(defer(BuildRow.manifest), defer(BuildRow.etags))
            .where(in_flux | is_any(BuildRow.uri, build_uris))
        )
        promoted = set(db.scalars(select(TargetRow.submission_id)))
        return Snapshot([(row, run) for row, run in rows], list(db.scalars(builds)), promoted)


def latest_attempts(ledger: Ledger, labels: Collection[str]) -> dict[str, int]:
    """Of those submissions and shared services, if they are known."""
    shared = select(ServiceRow.name).where(is_any(ServiceRow.name, labels), ServiceRow.pool.is_not(None))
    own = select(SubmissionRow.id, SubmissionRow.attempt).where(is_any(SubmissionRow.id, labels))
    with ledger.reading() as db:
        return dict.fromkeys(db.scalars(shared), 1) | dict(db.execute(own).all())


def is_superseded(ledger: Ledger, run: RunRow) -> bool:
    """True if the run was deleted and its id reused. Airflow's state for that id is then another run's."""
    newer = select(RunRow.id).filter_by(dag_id=run.dag_id, run_id=run.run_id).where(RunRow.id > run.id)
    with ledger.reading() as db:
        return db.scalar(newer.limit(1)) is not None
