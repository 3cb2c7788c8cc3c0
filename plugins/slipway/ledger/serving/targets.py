"""The one way onto an endpoint: `point` checks and writes who gets its traffic.

Each function is part of its caller's transaction.
"""

from collections.abc import Mapping, Sequence

from sqlalchemy import delete
from sqlalchemy.orm import Session

from slipway.accounts.rights import Rights
from slipway.core.errors import RefusalError
from slipway.ledger.accounts.teams import rights_of
from slipway.ledger.evals import evaluations, suites
from slipway.ledger.runs.tickets import find, require_found
from slipway.ledger.serving import texts
from slipway.ledger.serving.endpoint_queries import running_canary, weights_of
from slipway.ledger.tables import EndpointChangeRow, EndpointRow, RunRow, SubmissionRow, TargetRow, now
from slipway.serving.canary import CanaryState
from slipway.serving.endpoints import EndpointAction
from slipway.settings import Settings


def require_may_use(db: Session, name: str, rights: Rights, new_owner: str | None) -> None:
    """Raises unless the user may change that endpoint, or make it for `new_owner`."""
    if (endpoint := db.get(EndpointRow, name)) and endpoint.submission_id:
        rights.require_may_manage(f"The endpoint {name}", endpoint.owner, "endpoint")
    elif (namesake := find(db, name)) and namesake.owner != new_owner:
        message = f"{name} is the id of another owner's submission, which apps call by that name."
        raise RefusalError(403, message, "Choose another name for the endpoint.", "endpoint")


def require_may_point(db: Session, name: str, rows: Sequence[SubmissionRow], rights: Rights) -> None:
    """`rows` has the heaviest first."""
    require_may_use(db, name, rights, rows[0].owner if rows else None)
    for row in rows:
        rights.require_may_manage(row.id, row.owner)


def point(
    db: Session,
    run: RunRow,
    action: EndpointAction,
    name: str,
    weights: Mapping[str, int],
    settings: Settings,
    candidate: str | None = None,
    skipped: tuple[str, ...] = (),
) -> EndpointRow:
    """`weights` has the heaviest first, and is empty to delete the endpoint. A canary that is running ends.

    With a `candidate`, the caller goes on to start its canary against the incumbent in `weights`.
    Whoever gains traffic must have passed the suites, except those that are `skipped`. A rollback need not.
    """
    rows = [require_found(db, target) for target in ([candidate] if candidate else weights)]
    require_may_point(db, name, rows, rights_of(db, run.user_name, settings))
    canary, is_rollback = running_canary(db, name), action is EndpointAction.ROLLBACK
    arriving = [] if is_rollback else evaluations.arrivals(db, name, {candidate: 100} if candidate else weights)
    if not (canary and canary.run == run.id):  # A canary that has won passed them when it began.
        evaluations.require_passed(db, evaluations.jobs_at(db, name, arriving, settings, skipped))
    endpoint, main = db.get(EndpointRow, name) or EndpointRow(name=name, generation=0), next(iter(weights), None)
    before = list(weights_of(db, name))
    if canary:
        canary.state, canary.reason = CanaryState.CANCELLED, f"The endpoint was changed on {run.request}."
        before = [canary.incumbent]  # A rollback must never go to a candidate that did not pass.
    if not (main and before):
        endpoint.previous, endpoint.generation, endpoint.evals = None, endpoint.generation + 1, ()
        endpoint.is_open, endpoint.created_at, endpoint.owner = False, now(), rows[0].owner if rows else None
        texts.apply_rule(db, endpoint, None)
    elif len(weights) == 1:
        endpoint.previous = next((each for each in before if each != main), endpoint.previous)
    elif len(before) == 1:
        endpoint.previous = before[0]
    if not candidate:
        endpoint.evals = evaluations.merged(
            endpoint.evals, *(suites.still_there(db, row.content.evals) for row in arriving)
        )
    endpoint.submission_id, endpoint.run = main, run.id
    db.add(endpoint)
    db.flush()
    set_weights(db, name, weights)
    split = dict(weights) if len(weights) > 1 else None
    change = {"submission_id": candidate or main, "weights": split, "evals": skipped if arriving else ()}
    db.add(EndpointChangeRow(name=name, action=action, run=run.id, **change))
    return endpoint


def set_weights(db: Session, name: str, weights: Mapping[str, int]) -> None:
    db.execute(delete(TargetRow).filter_by(name=name))
    db.add_all(TargetRow(name=name, submission_id=target, weight=weight) for target, weight in weights.items())
