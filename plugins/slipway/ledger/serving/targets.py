"""Writes who gets an endpoint's traffic. Each function is part of its caller's transaction."""

from collections.abc import Mapping

from sqlalchemy import delete
from sqlalchemy.orm import Session

from slipway.ledger.serving.endpoint_queries import running_canary, weights_of
from slipway.ledger.tables import EndpointChangeRow, EndpointRow, RunRow, TargetRow, now
from slipway.serving.canary import CanaryState
from slipway.serving.endpoints import EndpointAction


def point(
    db: Session, run: RunRow, action: EndpointAction, name: str, weights: Mapping[str, int], about: str | None = None
) -> EndpointRow:
    """`weights` has the heaviest first, and is empty to delete the endpoint. A canary that is running ends.

    `about` is the submission that the history names, if not the heaviest.
    """
    endpoint, main = db.get(EndpointRow, name) or EndpointRow(name=name, generation=0), next(iter(weights), None)
    before = list(weights_of(db, name))
    if canary := running_canary(db, name):
        canary.state, canary.reason = CanaryState.CANCELLED, f"The run {run.run_id} changed the endpoint."
        before = [canary.incumbent]  # A rollback must never go to a candidate that did not pass.
    if not (main and before):
        endpoint.previous, endpoint.generation = None, endpoint.generation + 1
        endpoint.is_open, endpoint.created_at = False, now()
    elif len(weights) == 1:
        endpoint.previous = next((each for each in before if each != main), endpoint.previous)
    elif len(before) == 1:
        endpoint.previous = before[0]
    endpoint.submission_id, endpoint.run = main, run.id
    db.add(endpoint)
    db.flush()
    set_weights(db, name, weights)
    db.add(EndpointChangeRow(name=name, action=action, submission_id=about or main, run=run.id))
    return endpoint


def set_weights(db: Session, name: str, weights: Mapping[str, int]) -> None:
    db.execute(delete(TargetRow).filter_by(name=name))
    db.add_all(TargetRow(name=name, submission_id=target, weight=weight) for target, weight in weights.items())
