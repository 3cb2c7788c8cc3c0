"""Builds, shared by the submissions that claim them, and the lease to make one."""

import uuid

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from slipway.core.ticket import Ticket
from slipway.ledger.database import Ledger
from slipway.ledger.runs.tickets import require_held, require_live
from slipway.ledger.submissions.submission_queries import claimed_build, claimed_builds, may_take_lease
from slipway.ledger.tables import BuildRow, BuildState, ClaimRow, now
from slipway.planning.builds.recipe import Recipe
from slipway.planning.plan import BuildPlan
from slipway.settings import Settings
from slipway.storage.formats import Manifest
from slipway.storage.keys import builds_uri
from slipway.submission.model import Kind


def claim_builds(ledger: Ledger, ticket: Ticket, settings: Settings) -> None:
    with ledger.writing() as db:
        row = require_live(db, ticket)
        assert row.plan
        for wanted in row.plan.builds:
            if not db.get(ClaimRow, (row.id, wanted.kind)):
                build = _find_or_start(db, wanted, settings)
                db.add(ClaimRow(submission_id=row.id, kind=wanted.kind, build_id=build.id, reused=True))


def take_lease(ledger: Ledger, ticket: Ticket, kind: Kind) -> bool:
    """Takes the right to start the build's pod. Call it only after checking that there is no such pod."""
    with ledger.writing() as db:
        claim, build = claimed_build(db, require_live(db, ticket).id, kind)
        if build.state is not BuildState.BUILDING or not may_take_lease(db, build, ticket):
            return False
        build.holder, build.holder_attempt, build.updated_at = ticket.submission_id, ticket.attempt, now()
        claim.reused = False
        return True


def complete_build(ledger: Ledger, ticket: Ticket, kind: Kind, manifest: Manifest, etags: dict[str, str]) -> None:
    """Any submission that claims the build may record it as complete, even one that has just failed."""
    with ledger.writing() as db:
        _, build = claimed_build(db, require_held(db, ticket).id, kind)
        if build.state is BuildState.BUILDING:
            build.state, build.manifest, build.etags = BuildState.COMPLETE, manifest, etags
            build.holder = build.holder_attempt = None


def mark_damaged(ledger: Ledger, build: BuildRow) -> None:
    """Submissions that are serving it keep their claims. Any other gets a new build at its next preflight."""
    with ledger.writing() as db:
        complete = update(BuildRow).filter_by(id=build.id, state=BuildState.COMPLETE)
        db.execute(complete.values(state=BuildState.DAMAGED))


def mark_deleted(ledger: Ledger, uri: str) -> None:
    with ledger.writing() as db:
        deleting = update(BuildRow).filter_by(uri=uri, state=BuildState.DELETING)
        db.execute(deleting.values(state=BuildState.DELETED, holder=None, manifest=None))


def drop_damaged_claims(ledger: Ledger, ticket: Ticket) -> list[str]:
    """Returns the prefixes of damaged builds that nothing claims any more, which the caller must delete."""
    with ledger.writing() as db:
        claims = claimed_builds(db, require_live(db, ticket).id)
        damaged = [(claim, build) for claim, build in claims if build.state is BuildState.DAMAGED]
        return [build.uri for claim, build in damaged if drop_claim(db, claim, build)]


def drop_claim(db: Session, claim: ClaimRow, build: BuildRow) -> bool:
    """True if it was the build's last claim. The submission that had it must then delete the build."""
    db.delete(claim)
    if db.scalar(select(ClaimRow).filter_by(build_id=build.id).limit(1)):
        return False
    build.state, build.holder = BuildState.DELETING, claim.submission_id
    return True


def _find_or_start(db: Session, wanted: BuildPlan, settings: Settings) -> BuildRow:
    recipe = Recipe.of(wanted)
    # The kind decides the bucket. The repo keeps a report from naming someone else's fork of the same commit.
    key = {"recipe_digest": recipe.digest, "kind": wanted.kind, "repo": wanted.repo}
    usable = BuildRow.state.in_((BuildState.BUILDING, BuildState.COMPLETE))
    if build := db.scalar(select(BuildRow).filter_by(**key).where(usable)):
        return build
    # A prefix is never reused, so a slow delete of an old build cannot hit a new one.
    build_id = uuid.uuid4().hex[:20]
    bucket = settings.reward_bucket if wanted.kind == "reward" else settings.model_bucket
    uri = f"{builds_uri(bucket, settings.installation)}{build_id}/"
    shown = recipe.model_dump(include={"commit", "profile", "format_version"})
    db.add(build := BuildRow(id=build_id, uri=uri, state=BuildState.BUILDING, **key, **shown))
    db.flush()
    return build
