"""Every request for an endpoint. As with submissions, a request never undoes one that was made later."""

from datetime import datetime

from sqlalchemy import select
from sqlalchemy.orm import Session

from slipway.accounts.rights import may_manage, require_may_manage
from slipway.core.errors import SlipwayError
from slipway.core.findings import Finding
from slipway.core.refusals import NotFoundError, WrongStateError, not_yours
from slipway.core.ticket import Ticket
from slipway.ledger.database import Ledger
from slipway.ledger.runs.requests import overtaken_by
from slipway.ledger.runs.tickets import require_deployed, require_found, ticket_of
from slipway.ledger.serving import canaries, targets
from slipway.ledger.serving.endpoint_queries import pointing_to, running_canary, weights_of
from slipway.ledger.tables import EndpointChangeRow, EndpointRow, RunRow, SubmissionRow
from slipway.serving.endpoints import EndpointAction, EndpointRequest
from slipway.settings import Settings


def check_request(
    db: Session, request: EndpointRequest, user: str | None, asked_at: datetime, settings: Settings
) -> SubmissionRow:
    """Raises unless the request can be carried out now. Returns the submission that it is mainly about."""
    name, endpoint = request.endpoint, db.get(EndpointRow, request.endpoint)
    require_may_move(db, name, user, settings)
    if request.targets:
        rows = [require_deployed(require_found(db, target)) for target in request.targets]
    elif endpoint is None or endpoint.submission_id is None:
        raise NotFoundError(f"endpoint {name}", "Check it with `slipway endpoints`.")
    elif request.action is EndpointAction.DELETE:
        rows = [require_found(db, endpoint.submission_id)]
    else:
        rows = [require_found(db, _rollback_target(db, endpoint, request.leaving, user, asked_at))]
    if request.action is EndpointAction.CANARY and len(weights_of(db, name)) > 1 and not running_canary(db, name):
        raise WrongStateError(f"{name} is split, and a canary needs one incumbent.", "Promote one of them first.")
    for row in rows:
        require_may_manage(user, row, settings)
    return rows[0]


def require_may_move(db: Session, name: str, user: str | None, settings: Settings) -> None:
    """An endpoint belongs to the submitter of the submission that it points to."""
    if (endpoint := db.get(EndpointRow, name)) and endpoint.submission_id:
        submitter = require_found(db, endpoint.submission_id).submitted_by
        if not may_manage(user, submitter, settings):
            raise not_yours(f"The endpoint {name}", submitter, field="endpoint")


def choose_target(ledger: Ledger, ticket: Ticket, request: EndpointRequest, settings: Settings) -> Ticket:
    """Pins the run's submission, so that a rollback that is retried does not roll back again."""
    with ledger.writing() as db:
        run = db.get_one(RunRow, ticket.run)
        _require_last(db, run, request.endpoint)
        run.failure = None
        if run.submission_id is None:
            run.submission_id = check_request(db, request, run.user_name, run.requested_at, settings).id
        return ticket_of(run)


def carry_out(ledger: Ledger, ticket: Ticket, request: EndpointRequest, settings: Settings) -> None:
    with ledger.writing() as db:
        run, endpoint = db.get_one(RunRow, ticket.run), db.get(EndpointRow, request.endpoint)
        run.failure = None
        if endpoint and endpoint.run == run.id:
            return
        weights = {str(run.submission_id): 100} if request.action is EndpointAction.ROLLBACK else request.targets
        for target in weights:
            require_deployed(require_found(db, target))
        _require_may_change(db, run, request.endpoint, settings)
        candidate = request.submission_id if request.action is EndpointAction.CANARY else None
        if candidate and (incumbent := incumbent_of(db, request.endpoint, candidate)):
            endpoint = targets.point(db, run, request.action, request.endpoint, {incumbent: 100}, about=candidate)
            db.flush()
            canaries.start(db, run, endpoint, candidate, settings)
        else:
            action = EndpointAction.PROMOTE if candidate else request.action
            endpoint = targets.point(db, run, action, request.endpoint, weights)
        endpoint.is_open = endpoint.is_open if request.open is None else request.open


def incumbent_of(db: Session, name: str, candidate: str) -> str | None:
    """None if the endpoint has nothing serving to compare with. The candidate is then promoted at once."""
    incumbent = endpoint.submission_id if (endpoint := db.get(EndpointRow, name)) else None
    return incumbent if incumbent and incumbent != candidate and require_found(db, incumbent).should_serve else None


def follow_deployment(db: Session, row: SubmissionRow, settings: Settings) -> None:
    """Call it in the transaction that publishes the submission, before `deployed_at` is set.

    Its `endpoint` field counts only at its first deployment. Serving an old version again must not displace a new one.
    """
    if not (name := row.content.endpoint) or row.deployed_at:
        return
    if row.content.rollout == "canary" and incumbent_of(db, name, row.id):
        return  # `publish` starts a run for that.
    try:
        _require_may_change(db, run := db.get_one(RunRow, row.deploy_run), name, settings)
        targets.point(db, run, EndpointAction.PROMOTE, name, {row.id: 100})
    except SlipwayError as error:
        message = f"It was not promoted to {name}. {error.message} Promote it if that is still wanted."
        row.warnings = (*row.warnings, Finding(code="not_promoted", field="endpoint", message=message))


def require_no_endpoint(db: Session, row: SubmissionRow) -> None:
    if names := " and ".join(endpoint.name for endpoint in pointing_to(db, row.id)):
        remedy = "Promote another submission there or delete the endpoint, or force this and let its callers fail."
        raise WrongStateError(f"{row.id} is behind the endpoint {names}.", remedy)


def _rollback_target(
    db: Session, endpoint: EndpointRow, leaving: str | None, user: str | None, asked_at: datetime
) -> str:
    """Two people who react to one incident must not undo each other."""
    name, canary = endpoint.name, running_canary(db, endpoint.name)
    target = canary.incumbent if canary else endpoint.previous
    last = select(EndpointChangeRow, RunRow.user_name).join(RunRow).where(EndpointChangeRow.name == name)
    change, by = db.execute(last.order_by(EndpointChangeRow.id.desc()).limit(1)).one()
    remedy = "Look at it with `slipway endpoints`. If it must still go back, name the version to leave with --from."
    if leaving and leaving not in weights_of(db, name):
        raise WrongStateError(f"{name} does not point to {leaving} any more, but to {endpoint.submission_id}.", remedy)
    went_back = change.action in (EndpointAction.ROLLBACK, EndpointAction.UNDO)
    if not leaving and went_back and (change.at > asked_at or by != user or change.action is EndpointAction.UNDO):
        raise WrongStateError(f"{name} has already gone back to {endpoint.submission_id}.", remedy)
    if not target:
        raise WrongStateError(f"{name} has only ever pointed to {endpoint.submission_id}.", "Promote another.")
    return target


def _require_last(db: Session, run: RunRow, name: str) -> None:
    if (endpoint := db.get(EndpointRow, name)) and run.is_before(later := db.get_one(RunRow, endpoint.run)):
        raise overtaken_by(later, f"the endpoint {name}")


def _require_may_change(db: Session, run: RunRow, name: str, settings: Settings) -> None:
    _require_last(db, run, name)
    require_may_move(db, name, run.user_name, settings)
