"""Every change of a submission's status. Each function is part of its caller's transaction."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from slipway.core.errors import Code, Failure, SlipwayError
from slipway.ledger.reports import build_report
from slipway.ledger.runs import webhooks
from slipway.ledger.runs.tickets import hand_to
from slipway.ledger.serving import members
from slipway.ledger.submissions.transitions import Actor, Event, events_for, find_transition
from slipway.ledger.tables import Closing, HistoryRow, RunRow, StageRow, SubmissionRow, now
from slipway.serving.service import Health
from slipway.submission.status import Status

# The cleanup that an event starts. One that stalled goes on as it was.
_CLEANUPS = {
    Event.DEACTIVATE: Closing.DEACTIVATION,
    Event.TEARDOWN: Closing.TEARDOWN,
    Event.RUN_DIED: Closing.FAILURE,
    Event.GRACE_ENDED: Closing.TEARDOWN,
    Event.LIFETIME_ENDED: Closing.DEACTIVATION,
    Event.RETIRED: Closing.DEACTIVATION,
}


def start(db: Session, row: SubmissionRow, run: RunRow) -> None:
    """Adds a new submission."""
    hand_to(row, run)
    apply(db, row, Event.ADMIT)


def reopen(db: Session, row: SubmissionRow, run: RunRow) -> None:
    """Makes an ended submission pending again: a retry if `run` is its deploy run, and otherwise a redeploy."""
    event = Event.RETRY if run.id == row.deploy_run else Event.REDEPLOY
    row.was_inactive = row.status is Status.INACTIVE or keeps_builds(row)
    row.deploy_run, row.withdrawn, row.reserved_gpus = run.id, False, 0
    row.failure = row.failure_code = row.closing = row.builds_expire_at = None
    members.leave(db, row)
    members.forget_if_ended(row.service)
    hand_to(row, run)
    apply(db, row, event)


def publish(db: Session, row: SubmissionRow) -> None:
    row.deployed_at, row.was_inactive, row.on_trial = now(), False, False
    (service := row.service).seen_at = now()
    service.health, service.health_alerted = Health(ready=True, reason=None, at=now()), False  # The gate saw that.
    apply(db, row, Event.PUBLISH)
    members.record_stay(db, row)
    webhooks.enqueue(db, build_report(db, row))


def fail(db: Session, row: SubmissionRow, failure: Failure) -> None:
    row.failure, row.failure_code, row.closing = failure, failure.code, Closing.FAILURE
    members.leave(db, row)
    apply(db, row, Event.FAIL)


def begin_cleanup(db: Session, row: SubmissionRow, run: RunRow, event: Event, cause: SlipwayError) -> None:
    """`run` takes the submission over in order to end it. If it was still pending, `cause` becomes its failure."""
    if row.status is Status.PENDING:
        row.failure, row.failure_code = cause.at(_latest_stage(db, row)), cause.code
    row.withdrawn |= event in (Event.DEACTIVATE, Event.TEARDOWN) or row.status is Status.DEPLOYED
    row.closing = cleanup_after(row, event)
    members.leave(db, row)
    hand_to(row, run)
    apply(db, row, event)


def end_cleanup(db: Session, row: SubmissionRow, *, has_builds: bool) -> None:
    with_builds = Event.BUILDS_KEPT if keeps_builds(row) else Event.BUILDS_IN_GRACE
    event = with_builds if has_builds else Event.NOTHING_KEPT
    apply(db, row, event)
    row.closing = None
    members.forget_if_ended(row.service)
    row.warnings = tuple(warning for warning in row.warnings if warning.code != "replicas_not_ready")
    if event is not Event.BUILDS_IN_GRACE:
        row.builds_expire_at = None
    webhooks.enqueue(db, build_report(db, row))


def cleanup_after(row: SubmissionRow, event: Event) -> Closing:
    """A teardown that has begun is never softened to a deactivation."""
    if row.closing and (event is Event.CLEANUP_STALLED or row.closing is Closing.TEARDOWN):
        return row.closing
    return _CLEANUPS[event]


def event_that_starts(closing: Closing, row: SubmissionRow, actor: Actor) -> Event:
    """The event by which `actor` starts this kind of cleanup."""
    if row.closing is closing and actor is Actor.SWEEPER:
        return Event.CLEANUP_STALLED
    for event in events_for(row.status, actor):
        if _CLEANUPS.get(event) is closing:
            return event
    raise _not_allowed(row, f"{closing} by the {actor}")


def keeps_builds(row: SubmissionRow) -> bool:
    """Whether the cleanup under way keeps the builds for good."""
    return row.closing is Closing.DEACTIVATION or returns_to_inactive(row)


def returns_to_inactive(row: SubmissionRow) -> bool:
    """A redeploy of an inactive submission has failed. It must not cost the submission its builds."""
    return row.closing is Closing.FAILURE and row.was_inactive


def may_redeploy(row: SubmissionRow) -> bool:
    """Whether a new run may deploy it again. A deployed one must first have been asked to end."""
    return find_transition(row.status, Event.REDEPLOY) is not None and not row.should_serve


def may_retry(row: SubmissionRow) -> bool:
    """Whether its deploy run may take it back."""
    return find_transition(row.status, Event.RETRY) is not None and not row.withdrawn


def apply(db: Session, row: SubmissionRow, event: Event) -> None:
    """The only place where a status is written."""
    if not (transition := find_transition(row.status, event)):
        raise _not_allowed(row, event)
    if transition.target is not row.status:
        row.status = transition.target
        db.add(row)
        db.flush()  # A new row must exist before its history does.
        record_status(db, row)
        _copy_to_deploy_run(db, row)


def _copy_to_deploy_run(db: Session, row: SubmissionRow) -> None:
    """For the list of runs, which would otherwise need a join that no index can serve."""
    run = db.get_one(RunRow, row.deploy_run)
    run.status, run.failure_code = row.status, run.failure.code if run.failure else row.failure_code
    run.model_repo, run.model_name, run.developer_uid = row.model_repo, row.model_name, row.developer_uid


def record_status(db: Session, row: SubmissionRow) -> None:
    run = db.get_one(RunRow, row.current_run)
    db.add(HistoryRow(submission_id=row.id, status=row.status, by=f"{run.dag_id}/{run.run_id}"))


def _not_allowed(row: SubmissionRow, what: str) -> SlipwayError:
    message = f"{row.id} is {row.status}, and '{what}' is not allowed from there."
    return SlipwayError(Code.INTERNAL_ERROR, message, "Give the platform team the log.", permanent=True)


def _latest_stage(db: Session, row: SubmissionRow) -> str:
    latest = select(StageRow.name).filter_by(run=row.deploy_run).order_by(StageRow.started_at.desc()).limit(1)
    return db.scalar(latest) or "admit"
