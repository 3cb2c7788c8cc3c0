"""Every change of an endpoint. As with submissions, a request never undoes one that was made later."""

from sqlalchemy.orm import Session

from slipway.accounts.rights import may_manage, require_may_manage
from slipway.core.errors import SlipwayError
from slipway.core.findings import Finding
from slipway.core.refusals import NotFoundError, WrongStateError, not_yours
from slipway.core.ticket import Ticket
from slipway.ledger.database import Ledger
from slipway.ledger.runs.requests import overtaken_by
from slipway.ledger.runs.tickets import require_deployed, require_found, ticket_of
from slipway.ledger.serving.serving_queries import pointing_to
from slipway.ledger.tables import EndpointChangeRow, EndpointRow, RunRow, SubmissionRow
from slipway.serving.endpoints import EndpointAction
from slipway.settings import Settings


def check_request(
    db: Session, action: EndpointAction, name: str, submission_id: str | None, user: str | None, settings: Settings
) -> SubmissionRow:
    """Raises unless the request can be carried out now. Returns the submission that it is about."""
    require_may_move(db, name, user, settings)
    endpoint = db.get(EndpointRow, name)
    if action is EndpointAction.PROMOTE:
        row = require_deployed(require_found(db, str(submission_id)))
    elif endpoint is None or endpoint.submission_id is None:
        raise NotFoundError(f"endpoint {name}", "Check it with `slipway endpoints`.")
    elif action is EndpointAction.DELETE:
        row = require_found(db, endpoint.submission_id)
    elif endpoint.previous:
        row = require_found(db, endpoint.previous)
    else:
        raise WrongStateError(f"{name} has only ever pointed to {endpoint.submission_id}.", "Promote another.")
    require_may_manage(user, row, settings)
    return row


def require_may_move(db: Session, name: str, user: str | None, settings: Settings) -> None:
    """An endpoint belongs to the submitter of the submission that it points to."""
    if (endpoint := db.get(EndpointRow, name)) and endpoint.submission_id:
        submitter = require_found(db, endpoint.submission_id).submitted_by
        if not may_manage(user, submitter, settings):
            raise not_yours(f"The endpoint {name}", submitter, field="endpoint")


def choose_target(
    ledger: Ledger, ticket: Ticket, action: EndpointAction, name: str, submission_id: str | None, settings: Settings
) -> Ticket:
    """Pins the run's submission, so that a rollback that is retried does not roll back again."""
    with ledger.writing() as db:
        run = db.get_one(RunRow, ticket.run)
        _require_last(db, run, name)
        run.failure = None
        if run.submission_id is None:
            run.submission_id = check_request(db, action, name, submission_id, run.user_name, settings).id
        return ticket_of(run)


def carry_out(ledger: Ledger, ticket: Ticket, action: EndpointAction, name: str, settings: Settings) -> None:
    with ledger.writing() as db:
        run, endpoint = db.get_one(RunRow, ticket.run), db.get(EndpointRow, name)
        run.failure = None
        if endpoint is None or endpoint.run != run.id:
            row = (
                None if action is EndpointAction.DELETE else require_deployed(require_found(db, str(run.submission_id)))
            )
            _move(db, run, action, name, row, settings)


def follow_deployment(db: Session, row: SubmissionRow, settings: Settings) -> None:
    """Call it in the transaction that publishes the submission, before `deployed_at` is set.

    Its `endpoint` field counts only at its first deployment. Serving an old version again must not displace a new one.
    """
    for endpoint in pointing_to(db, row.id):
        endpoint.attempt, endpoint.generation = row.attempt, endpoint.generation + 1
    if (name := row.content.endpoint) and row.deployed_at is None:
        try:
            _move(db, db.get_one(RunRow, row.deploy_run), EndpointAction.PROMOTE, name, row, settings)
        except SlipwayError as error:
            message = f"It was not promoted to {name}. {error.message} Promote it if that is still wanted."
            row.warnings = (*row.warnings, Finding(code="not_promoted", field="endpoint", message=message))


def require_no_endpoint(db: Session, row: SubmissionRow) -> None:
    if names := " and ".join(endpoint.name for endpoint in pointing_to(db, row.id)):
        remedy = "Promote another submission there or delete the endpoint, or force this and let its callers fail."
        raise WrongStateError(f"{row.id} is behind the endpoint {names}.", remedy)


def _require_last(db: Session, run: RunRow, name: str) -> None:
    if (endpoint := db.get(EndpointRow, name)) and run.is_before(later := db.get_one(RunRow, endpoint.run)):
        raise overtaken_by(later, f"the endpoint {name}")


def _move(
    db: Session, run: RunRow, action: EndpointAction, name: str, row: SubmissionRow | None, settings: Settings
) -> None:
    _require_last(db, run, name)
    require_may_move(db, name, run.user_name, settings)
    endpoint, target = db.get(EndpointRow, name) or EndpointRow(name=name, generation=0), row.id if row else None
    if endpoint.submission_id != target:
        endpoint.previous = endpoint.submission_id if row else None
    endpoint.submission_id, endpoint.attempt = target, row.attempt if row else 0
    endpoint.run, endpoint.generation = run.id, endpoint.generation + 1
    db.add(endpoint)
    db.flush()
    db.add(EndpointChangeRow(name=name, action=action, submission_id=target, run=run.id))
