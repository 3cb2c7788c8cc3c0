"""Reads one submission, the builds that it claims, and what is left to do for it."""

from datetime import timedelta

from sqlalchemy import select
from sqlalchemy.orm import Session

from slipway.core.errors import SlipwayError
from slipway.core.ticket import Ticket
from slipway.ledger.database import Ledger
from slipway.ledger.runs.tickets import find, find_held, overtaken_error, require_held, require_live
from slipway.ledger.tables import BuildRow, ClaimRow, RunRow, SubmissionRow, now
from slipway.planning.plan import Plan
from slipway.settings import Settings
from slipway.submission.model import Kind
from slipway.submission.status import Status

# How long a holder has from taking the lease to making its pod. After that, only the pod protects it.
_LEASE_WITHOUT_POD = timedelta(minutes=2)


def live_submission(ledger: Ledger, ticket: Ticket) -> SubmissionRow:
    """Raises `cancelled` unless this attempt owns the submission, and it is pending or deployed."""
    with ledger.reading() as db:
        return require_live(db, ticket)


def held_submission(ledger: Ledger, ticket: Ticket) -> SubmissionRow | None:
    with ledger.reading() as db:
        return find_held(db, ticket)


def pinned_plan(ledger: Ledger, ticket: Ticket) -> Plan:
    with ledger.reading() as db:
        plan = require_held(db, ticket).plan
    assert plan
    return plan


def submission_row(ledger: Ledger, submission_id: str) -> SubmissionRow | None:
    with ledger.reading() as db:
        return find(db, submission_id)


def interruption(ledger: Ledger, ticket: Ticket, settings: Settings) -> SlipwayError | None:
    """The error for a teardown run whose submission a later request took over before the cleanup had finished."""
    with ledger.reading() as db:
        run = db.get_one(RunRow, ticket.run)
        if run.submission_id is None or run.cleaned_up or find_held(db, ticket):
            return None
        return overtaken_error(db, run, run.submission_id, settings)


def made_nothing(ledger: Ledger, ticket: Ticket) -> bool:
    """True if no pod, service or object can exist for the run: it has no submission, or one that never had a plan."""
    with ledger.reading() as db:
        row = find_held(db, ticket)
        return ticket.submission_id is None or (row is not None and row.plan is None)


def needs_cleanup(ledger: Ledger, ticket: Ticket) -> bool:
    """True if the run holds a submission whose cleanup has begun and not finished."""
    with ledger.reading() as db:
        return bool((row := find_held(db, ticket)) and row.closing)


def layer_errors(ledger: Ledger, submission_id: str) -> dict[str, float]:
    with ledger.reading() as db:
        manifests = [build.manifest for _, build in claimed_builds(db, submission_id) if build.kind == "model"]
    return manifests[0].layer_errors if manifests and manifests[0] else {}


def claimed_builds(db: Session, submission_id: str) -> list[tuple[ClaimRow, BuildRow]]:
    query = select(ClaimRow, BuildRow).join(BuildRow).where(ClaimRow.submission_id == submission_id)
    return [(claim, build) for claim, build in db.execute(query.order_by(ClaimRow.kind))]


def builds_of(ledger: Ledger, ticket: Ticket) -> dict[Kind, BuildRow]:
    with ledger.reading() as db:
        return {claim.kind: build for claim, build in claimed_builds(db, require_held(db, ticket).id)}


def lease_is_open(ledger: Ledger, ticket: Ticket, kind: Kind) -> bool:
    with ledger.reading() as db:
        return may_take_lease(db, claimed_build(db, require_live(db, ticket).id, kind)[1], ticket)


def claimed_build(db: Session, submission_id: str, kind: Kind) -> tuple[ClaimRow, BuildRow]:
    claim = db.get_one(ClaimRow, (submission_id, kind))
    return claim, db.get_one(BuildRow, claim.build_id)


def may_take_lease(db: Session, build: BuildRow, ticket: Ticket) -> bool:
    holder = find(db, build.holder)
    in_progress = holder is not None and (holder.status, holder.attempt) == (Status.PENDING, build.holder_attempt)
    return not in_progress or build.holder == ticket.submission_id or build.updated_at < now() - _LEASE_WITHOUT_POD
