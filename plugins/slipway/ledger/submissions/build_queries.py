"""Reads the builds that a submission claims."""

from datetime import timedelta

from sqlalchemy import select
from sqlalchemy.orm import Session

from slipway.core.ticket import Ticket
from slipway.ledger.database import Ledger
from slipway.ledger.runs.tickets import find, require_held, require_live
from slipway.ledger.tables import BuildRow, ClaimRow, now
from slipway.submission.model import Kind
from slipway.submission.status import Status


def layer_errors(ledger: Ledger, submission_id: str) -> dict[str, float]:
    with ledger.reading() as db:
        manifests = [build.manifest for _, build in claimed_builds(db, submission_id) if build.kind == "model"]
    return manifests[0].layer_errors if manifests and manifests[0] else {}


# How long a holder has from taking the lease to making its pod. After that, only the pod protects it.
_LEASE_WITHOUT_POD = timedelta(minutes=2)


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
