"""The three steps of a cleanup: take the submission over, release its builds, and record the final status."""

from collections.abc import Collection
from datetime import timedelta

from sqlalchemy import select
from sqlalchemy.orm import Session

from slipway.core.dags import DEPLOY_DAG
from slipway.core.errors import Code, Owner, SlipwayError, not_found
from slipway.core.ticket import Ticket
from slipway.ledger.accounts.teams import rights_of
from slipway.ledger.database import Ledger
from slipway.ledger.runs.tickets import find, find_held, find_run, require_last, require_latest_apply, ticket_of
from slipway.ledger.serving.endpoint_queries import pointing_to
from slipway.ledger.serving.endpoints import require_no_endpoint
from slipway.ledger.submissions import lifecycle
from slipway.ledger.submissions.builds import drop_claim
from slipway.ledger.submissions.submission_queries import claimed_builds
from slipway.ledger.submissions.transitions import Actor, Event
from slipway.ledger.tables import BuildRow, BuildState, Closing, RunRow, SubmissionRow, now
from slipway.settings import Settings
from slipway.submission.status import Status


def withdraw(
    ledger: Ledger, ticket: Ticket, submission_id: str, settings: Settings, *, keep_builds: bool, force: bool
) -> Ticket:
    """Starts a requested teardown or deactivation. A run that is still working on the submission is cancelled."""
    with ledger.writing() as db:
        run = db.get_one(RunRow, ticket.run)
        if row := find(db, submission_id):
            return _withdraw(db, run, row, settings, keep_builds=keep_builds, force=force)
        # The request is stored all the same, and cancels an older deploy run of that id that has yet to start.
        require_last(db, run, submission_id, settings)
    raise not_found(submission_id, "Check it with `slipway list`.")


def cancel(ledger: Ledger, ticket: Ticket, run_id: str, settings: Settings) -> Ticket:
    """Ends what a deploy run has made. One that has no submission yet will be refused when it asks for one."""
    with ledger.writing() as db:
        run, cancelled = db.get_one(RunRow, ticket.run), find_run(db, run_id, DEPLOY_DAG)
        row = find(db, cancelled.submission_id) if cancelled else None
        if cancelled and row and row.deploy_run == cancelled.id:
            # A redeploy that is cancelled goes back to how it was. While it is pending, no endpoint depends on it.
            keep_builds = row.was_inactive or row.status is Status.INACTIVE
            return _withdraw(db, run, row, settings, keep_builds=keep_builds, force=row.status is Status.PENDING)
        if cancelled:
            rights_of(db, run.user_name, settings).require_may_manage("That run", cancelled.user_name)
        run.cancels, run.cleaned_up, run.failure = run_id, True, None
        return ticket_of(run)


def check_request(db: Session, row: SubmissionRow, user: str | None, settings: Settings, *, force: bool) -> None:
    """Raises unless the user may end the submission now."""
    rights_of(db, user, settings).require_may_manage(row.id, row.owner)
    if not force:
        require_no_endpoint(db, row)


def _withdraw(
    db: Session, run: RunRow, row: SubmissionRow, settings: Settings, *, keep_builds: bool, force: bool
) -> Ticket:
    # A teardown that is cleared keeps its place in the order, so it cannot end what was redeployed since.
    require_latest_apply(db, run)
    require_last(db, run, row.id, settings)
    check_request(db, row, run.user_name, settings, force=force)
    cause = SlipwayError(Code.CANCELLED, f"It was ended on {run.request}.", "Redeploy it if it is wanted.")
    lifecycle.begin_cleanup(db, row, run, Event.DEACTIVATE if keep_builds else Event.TEARDOWN, cause)
    return ticket_of(run)


def take_over_if_unchanged(
    ledger: Ledger,
    sweep: Ticket,
    seen: SubmissionRow,
    closing: Closing,
    cause: SlipwayError,
    actor: Actor = Actor.SWEEPER,
) -> Ticket | None:
    """Starts a cleanup that nobody asked for. Returns None if the row has changed since it was read."""
    with ledger.writing() as db:
        row, run = find(db, seen.id), db.get_one(RunRow, sweep.run)
        if row is None or row.updated_at != seen.updated_at:
            return None
        if row.should_serve and pointing_to(db, row.id):
            return None  # It has just been promoted.
        lifecycle.begin_cleanup(db, row, run, lifecycle.event_that_starts(closing, row, actor), cause)
        return ticket_of(run)


def release(ledger: Ledger, ticket: Ticket, settings: Settings) -> list[str]:
    """Drops the claims on builds that are not kept, and returns the S3 prefixes to delete. The pods must be gone."""
    with ledger.writing() as db:
        if not (row := _closing(db, ticket)):
            return []
        grace = _grace(row, settings)
        keeps = lifecycle.keeps_builds(row) or grace > timedelta()
        row.builds_expire_at = row.builds_expire_at or (now() + grace if grace else None)
        for claim, build in claimed_builds(db, row.id):
            if not (keeps and build.state is BuildState.COMPLETE):
                drop_claim(db, claim, build)
        return [*(build.uri for build in _to_delete(db, row)), *row.spec_uris]


def finish(ledger: Ledger, ticket: Ticket, emptied: Collection[str]) -> bool:
    """Records the final status. `emptied` are the prefixes that are now empty. False if no cleanup was under way."""
    with ledger.writing() as db:
        if not (row := _closing(db, ticket)):
            return False
        for build in _to_delete(db, row):
            if build.uri in emptied:
                build.state, build.holder, build.manifest = BuildState.DELETED, None, None
        row.spec_uris = tuple(uri for uri in row.spec_uris if uri not in emptied)
        lifecycle.end_cleanup(db, row, has_builds=bool(claimed_builds(db, row.id)))
        run = db.get_one(RunRow, ticket.run)
        run.failure, run.cleaned_up = None, True
        return True


def _closing(db: Session, ticket: Ticket) -> SubmissionRow | None:
    row = find_held(db, ticket)
    return row if row and row.closing else None


def _to_delete(db: Session, row: SubmissionRow) -> list[BuildRow]:
    return list(db.scalars(select(BuildRow).filter_by(state=BuildState.DELETING, holder=row.id)))


def _grace(row: SubmissionRow, settings: Settings) -> timedelta:
    if row.closing is not Closing.FAILURE or row.failure is None:
        return timedelta()
    theirs = row.failure.owner is Owner.SUBMITTER
    return timedelta(seconds=settings.submitter_grace_s if theirs else settings.platform_grace_s)
