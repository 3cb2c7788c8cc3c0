"""What the sweeper reads from the ledger, and writes to it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from sqlalchemy import ARRAY, ColumnElement, Text, any_, bindparam, or_, select, update
from sqlalchemy.orm import InstrumentedAttribute, defer

from slipway.core.errors import SlipwayError
from slipway.core.findings import Finding
from slipway.core.report import Health, Status
from slipway.core.ticket import Ticket
from slipway.ledger import lifecycle
from slipway.ledger.database import Ledger
from slipway.ledger.endpoint_queries import pointing_to
from slipway.ledger.ownership import find, ticket_of
from slipway.ledger.tables import BuildRow, BuildState, Closing, EndpointRow, RunRow, SubmissionRow
from slipway.ledger.transitions import Actor

_BATCH = 200  # Other writers wait while a batch holds the lock.
# The sweeper leaves recently updated rows alone, so its own observations must not count as updates.
_QUIETLY = {"updated_at": SubmissionRow.updated_at}


@dataclass(frozen=True)
class Snapshot:
    open: list[tuple[SubmissionRow, RunRow]]
    """Every submission that may have something running or expiring, with the run that owns it."""
    builds: list[BuildRow]
    """The builds that are being built or deleted, and those whose URIs were given."""
    endpoints: list[EndpointRow]


def take_snapshot(ledger: Ledger, build_uris: Collection[str]) -> Snapshot:
    is_open = or_(SubmissionRow.status.not_in((Status.INACTIVE, Status.TORNDOWN)), SubmissionRow.closing.is_not(None))
    in_flux = BuildRow.state.in_((BuildState.BUILDING, BuildState.DELETING))
    with ledger.reading() as db:
        rows = db.execute(select(SubmissionRow, RunRow).join(RunRow, RunRow.id == SubmissionRow.owner).where(is_open))
        builds = (
            select(BuildRow)
            .options(defer(BuildRow.manifest), defer(BuildRow.etags))
            .where(in_flux | _is_any(BuildRow.uri, build_uris))
        )
        endpoints = list(db.scalars(select(EndpointRow).order_by(EndpointRow.name)))
        return Snapshot([(row, run) for row, run in rows], list(db.scalars(builds)), endpoints)


def is_superseded(ledger: Ledger, run: RunRow) -> bool:
    """True if the run was deleted and its id reused. Airflow's state for that id is then another run's."""
    newer = select(RunRow.id).filter_by(dag_id=run.dag_id, run_id=run.run_id).where(RunRow.id > run.id)
    with ledger.reading() as db:
        return db.scalar(newer.limit(1)) is not None


def take_over_if_unchanged(
    ledger: Ledger, sweep: Ticket, seen: SubmissionRow, closing: Closing, cause: SlipwayError
) -> Ticket | None:
    """Starts the sweeper's cleanup of a submission. Returns None if its row has changed since the sweep read it."""
    with ledger.writing() as db:
        row, run = find(db, seen.id), db.get_one(RunRow, sweep.run)
        if row is None or row.updated_at != seen.updated_at:
            return None
        if row.should_serve and pointing_to(db, row.id):
            return None  # It has just been promoted.
        lifecycle.begin_cleanup(db, row, run, lifecycle.event_that_starts(closing, row, Actor.SWEEPER), cause)
        return ticket_of(run)


def mark_deleted(ledger: Ledger, uri: str) -> None:
    with ledger.writing() as db:
        deleting = update(BuildRow).filter_by(uri=uri, state=BuildState.DELETING)
        db.execute(deleting.values(state=BuildState.DELETED, holder=None, manifest=None))


def record_health(ledger: Ledger, healths: Sequence[tuple[SubmissionRow, Health]]) -> None:
    """Skips a submission that another run has taken over since it was read."""
    for start in range(0, len(healths), _BATCH):
        with ledger.writing() as db:
            for seen, health in healths[start : start + _BATCH]:
                unchanged = update(SubmissionRow).filter_by(id=seen.id, attempt=seen.attempt)
                rearmed = {"health_alerted": False} if health.ready else {}
                db.execute(unchanged.values(health=health, **rearmed, **_QUIETLY))


def record_alerted(ledger: Ledger, submission_ids: Collection[str]) -> None:
    with ledger.writing() as db:
        alerted = update(SubmissionRow).where(_is_any(SubmissionRow.id, submission_ids))
        db.execute(alerted.values(health_alerted=True, **_QUIETLY))


def record_missing_service(ledger: Ledger, seen: SubmissionRow) -> None:
    message = f"The service {seen.service_name} has vanished. Deactivate the submission, then redeploy it."
    with ledger.writing() as db:
        row = find(db, seen.id)
        if row and row.updated_at == seen.updated_at:
            warning = Finding(code="service_missing", field=None, message=message)
            row.warnings = tuple(dict.fromkeys((*row.warnings, warning)))


def _is_any(column: InstrumentedAttribute[str], values: Collection[str]) -> ColumnElement[bool]:
    """One array parameter. With IN, each value would be one, and Postgres takes at most 65,535."""
    return column == any_(bindparam(None, list(values), ARRAY(Text)))
