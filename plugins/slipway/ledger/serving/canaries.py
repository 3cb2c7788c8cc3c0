"""Starts a canary, moves it on, and ends it."""

from datetime import timedelta

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from slipway.core.errors import Code, RefusalError, SlipwayError
from slipway.core.findings import Finding
from slipway.ledger.database import Ledger
from slipway.ledger.reports import build_report
from slipway.ledger.runs import webhooks
from slipway.ledger.runs.tickets import require_found
from slipway.ledger.serving import targets
from slipway.ledger.serving.canary_queries import traffic_of
from slipway.ledger.tables import CanaryRow, ConversationRow, EndpointChangeRow, EndpointRow, RunRow, now
from slipway.serving.canary import CanaryState, CanaryStep
from slipway.serving.endpoints import EndpointAction
from slipway.settings import Settings

_FAILURES = {
    CanaryState.WORSE: (Code.CANARY_WORSE, "did worse than {}", "Find the cause, and resubmit it."),
    CanaryState.INCONCLUSIVE: (
        Code.CANARY_INCONCLUSIVE,
        "could not be compared with {}",
        "Start another canary when there is more traffic, or promote it directly.",
    ),
    CanaryState.CANCELLED: (Code.CANCELLED, "did not finish its canary against {}", "Start another if it is wanted."),
}


def start(db: Session, run: RunRow, endpoint: EndpointRow, candidate: str, settings: Settings) -> None:
    """The endpoint has no canary running, and points to its incumbent alone."""
    deadline, sides = (
        now() + timedelta(seconds=settings.canary_deadline_s),
        {"candidate": candidate, "incumbent": endpoint.submission_id},
    )
    db.add(canary := CanaryRow(run=run.id, name=endpoint.name, state=CanaryState.RUNNING, deadline=deadline, **sides))
    _weigh(db, canary, min(settings.canary_steps))


def take_step(ledger: Ledger, seen: CanaryRow, step: CanaryStep, settings: Settings) -> None:
    """Nothing happens if the canary has moved on or ended since it was seen."""
    with ledger.writing() as db:
        canary, run = db.get_one(CanaryRow, seen.run), db.get_one(RunRow, seen.run)
        if (canary.state, canary.weight) != (CanaryState.RUNNING, seen.weight):
            return
        if step.weight:
            _weigh(db, canary, step.weight)
            return
        if step.state is CanaryState.PROMOTED:
            try:
                targets.point(db, run, EndpointAction.PROMOTE, canary.name, {canary.candidate: 100}, settings)
            except RefusalError as refusal:  # Whoever started it has lost the right since.
                step = CanaryStep(state=CanaryState.CANCELLED, reason=refusal.message)
        if step.state is not CanaryState.PROMOTED:
            targets.set_weights(db, canary.name, {canary.incumbent: 100})
            db.add(
                EndpointChangeRow(
                    name=canary.name, action=EndpointAction.UNDO, submission_id=canary.incumbent, run=run.id
                )
            )
        canary.state, canary.reason = step.state, step.reason
        if error := failure_of(canary):
            _tell_owner(db, canary, error)


def store_totals(ledger: Ledger) -> None:
    """Of the canaries that have ended. Their conversations are deleted, with any that were written late."""
    with ledger.writing_own_rows() as db:
        has_ended = CanaryRow.state != CanaryState.RUNNING
        for canary in db.scalars(select(CanaryRow).where(has_ended, CanaryRow.traffic.is_(None))).all():
            canary.traffic = traffic_of(db, canary)
        stored = select(CanaryRow.run).where(CanaryRow.traffic.is_not(None))
        db.execute(delete(ConversationRow).where(ConversationRow.canary.in_(stored)))


def failure_of(canary: CanaryRow) -> SlipwayError | None:
    if canary.state not in _FAILURES:
        return None
    code, what, remedy = _FAILURES[canary.state]
    message = f"{canary.candidate} {what.format(canary.incumbent)}, and was not promoted to {canary.name}."
    return SlipwayError(code, f"{message} {canary.reason}", remedy)


def _weigh(db: Session, canary: CanaryRow, weight: int) -> None:
    canary.weight, canary.weight_since = weight, now()
    targets.set_weights(db, canary.name, {canary.incumbent: 100 - weight, canary.candidate: weight})


def _tell_owner(db: Session, canary: CanaryRow, error: SlipwayError) -> None:
    """On the submission's report and page, and by a webhook."""
    row = require_found(db, canary.candidate)
    others = (warning for warning in row.warnings if warning.code != "canary_failed")
    row.warnings = (*others, Finding(code="canary_failed", field="endpoint", message=error.message))
    webhooks.enqueue(db, build_report(db, row), occasion=f"canary {canary.run}")
