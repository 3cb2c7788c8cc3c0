"""Every request for an endpoint. As with submissions, a request never undoes one that was made later."""

from datetime import datetime

from sqlalchemy import select
from sqlalchemy.orm import Session

from slipway.core.errors import RefusalError, SlipwayError, not_found
from slipway.core.findings import Finding
from slipway.core.ticket import Ticket
from slipway.ledger.accounts.teams import rights_of
from slipway.ledger.database import Ledger
from slipway.ledger.evals import evaluations, suites
from slipway.ledger.evals.evaluations import EvalJob
from slipway.ledger.runs.tickets import overtaken_by, require_deployed, require_found, require_latest_apply, ticket_of
from slipway.ledger.serving import canaries, targets
from slipway.ledger.serving.endpoint_queries import incumbent_of, pointing_to, running_canary, weights_of
from slipway.ledger.tables import EndpointChangeRow, EndpointRow, RunRow, SubmissionRow
from slipway.serving.endpoints import ACCESS_ACTIONS, EVAL_ACTIONS, NOT_MOVES, EndpointAction, EndpointRequest
from slipway.settings import Settings


def check_request(
    db: Session, request: EndpointRequest, user: str | None, asked_at: datetime, settings: Settings
) -> SubmissionRow:
    """Raises unless the request can be carried out now. Returns the submission that it is mainly about."""
    name, endpoint = request.endpoint, db.get(EndpointRow, request.endpoint)
    rights = rights_of(db, user, settings)
    if endpoint and endpoint.submission_id:
        targets.require_may_use(db, name, rights, endpoint.owner)
    if request.targets:
        rows = [require_deployed(require_found(db, target)) for target in request.targets]
    elif endpoint is None or endpoint.submission_id is None:
        raise not_found(f"endpoint {name}", "Check it with `slipway endpoints`.")
    elif request.action is not EndpointAction.ROLLBACK:
        if request.action is EndpointAction.REQUIRE_EVALS:
            suites.require_may_require(db, request.evals, rights)
        elif missing := sorted({rule.suite for rule in request.evals} - {rule.suite for rule in endpoint.evals}):
            raise RefusalError(409, f"{name} does not require {missing[0]}.", f"Look with `slipway endpoints {name}`.")
        return require_found(db, endpoint.submission_id)
    else:
        rows = [require_found(db, _rollback_target(db, endpoint, request.leaving, user, asked_at))]
    if request.action is EndpointAction.CANARY and len(weights_of(db, name)) > 1 and not running_canary(db, name):
        raise RefusalError(409, f"{name} is split, and a canary needs one incumbent.", "Promote one of them first.")
    targets.require_may_point(db, name, rows, rights)
    _evals_needed(db, request, settings)  # Raises if a suite or its judge is missing.
    return rows[0]


def choose_target(ledger: Ledger, ticket: Ticket, request: EndpointRequest, settings: Settings) -> Ticket:
    """Pins the run's submission, so that a rollback that is retried does not roll back again."""
    with ledger.writing() as db:
        run = db.get_one(RunRow, ticket.run)
        require_latest_apply(db, run)
        if request.action not in NOT_MOVES:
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
        if request.action in EVAL_ACTIONS:
            _set_evals(db, run, request, settings)
            return
        if request.action in ACCESS_ACTIONS:
            check_request(db, request, run.user_name, run.requested_at, settings)
            _set_access(
                db, run, db.get_one(EndpointRow, request.endpoint), is_open=request.action is EndpointAction.OPEN
            )
            return
        weights = {str(run.submission_id): 100} if request.action is EndpointAction.ROLLBACK else request.targets
        for target in weights:
            require_deployed(require_found(db, target))
        _require_last(db, run, request.endpoint)
        candidate = request.submission_id if request.action is EndpointAction.CANARY else None
        if candidate and (incumbent := incumbent_of(db, request.endpoint, candidate)):
            endpoint = targets.point(
                db, run, request.action, request.endpoint, {incumbent: 100}, settings, candidate, request.skip_evals
            )
            db.flush()
            canaries.start(db, run, endpoint, candidate, settings)
        elif endpoint and request.open is not None and list(weights_of(db, endpoint.name)) == [request.submission_id]:
            targets.require_may_use(db, endpoint.name, rights_of(db, run.user_name, settings), endpoint.owner)
            endpoint.run = run.id  # It stays where it is, so only its access changes.
        else:
            action = EndpointAction.PROMOTE if candidate else request.action
            endpoint = targets.point(db, run, action, request.endpoint, weights, settings, skipped=request.skip_evals)
        if request.open is not None and weights:
            _set_access(db, run, endpoint, is_open=request.open)


def evals_needed(ledger: Ledger, ticket: Ticket, request: EndpointRequest, settings: Settings) -> list[EvalJob]:
    """There are none once this run has moved the endpoint."""
    with ledger.reading() as db:
        if (endpoint := db.get(EndpointRow, request.endpoint)) and endpoint.run == ticket.run:
            return []
        return _evals_needed(db, request, settings)


def _evals_needed(db: Session, request: EndpointRequest, settings: Settings) -> list[EvalJob]:
    rows = evaluations.arrivals(db, request.endpoint, request.targets)
    return evaluations.jobs_at(db, request.endpoint, rows, settings, request.skip_evals)


def follow_deployment(db: Session, row: SubmissionRow, settings: Settings) -> None:
    """Call it in the transaction that publishes the submission, before `deployed_at` is set.

    Its `endpoint` field counts only at its first deployment. Serving an old version again must not displace a new one.
    """
    if not (name := row.content.endpoint) or row.deployed_at:
        return
    if row.content.rollout == "canary" and incumbent_of(db, name, row.id):
        return  # `publish` starts a run for that.
    try:
        _require_last(db, run := db.get_one(RunRow, row.deploy_run), name)
        targets.point(db, run, EndpointAction.PROMOTE, name, {row.id: 100}, settings)
    except SlipwayError as error:
        message = f"It was not promoted to {name}. {error.message} Promote it if that is still wanted."
        row.warnings = (*row.warnings, Finding(code="not_promoted", field="endpoint", message=message))


def require_no_endpoint(db: Session, row: SubmissionRow) -> None:
    if names := " and ".join(endpoint.name for endpoint in pointing_to(db, row.id)):
        remedy = "Promote another submission there or delete the endpoint, or force this and let its callers fail."
        raise RefusalError(409, f"{row.id} is behind the endpoint {names}.", remedy)


def _rollback_target(
    db: Session, endpoint: EndpointRow, leaving: str | None, user: str | None, asked_at: datetime
) -> str:
    """Two people who react to one incident must not undo each other."""
    name, canary = endpoint.name, running_canary(db, endpoint.name)
    target = canary.incumbent if canary else endpoint.previous
    last = select(EndpointChangeRow, RunRow.user_name).join(RunRow).where(EndpointChangeRow.name == name)
    last = last.where(EndpointChangeRow.action.not_in(NOT_MOVES))
    change, by = db.execute(last.order_by(EndpointChangeRow.id.desc()).limit(1)).one()
    remedy = "Look at it with `slipway endpoints`. If it must still go back, name the version to leave with --from."
    if leaving and leaving not in weights_of(db, name):
        raise RefusalError(
            409, f"{name} does not point to {leaving} any more, but to {endpoint.submission_id}.", remedy
        )
    went_back = change.action in (EndpointAction.ROLLBACK, EndpointAction.UNDO)
    if not leaving and went_back and (change.at > asked_at or by != user or change.action is EndpointAction.UNDO):
        raise RefusalError(409, f"{name} has already gone back to {endpoint.submission_id}.", remedy)
    if not target:
        raise RefusalError(409, f"{name} has only ever pointed to {endpoint.submission_id}.", "Promote another.")
    return target


def _require_last(db: Session, run: RunRow, name: str) -> None:
    if (endpoint := db.get(EndpointRow, name)) and run.is_before(later := db.get_one(RunRow, endpoint.run)):
        raise overtaken_by(later, f"the endpoint {name}")


def _set_access(db: Session, run: RunRow, endpoint: EndpointRow, *, is_open: bool) -> None:
    """It is ordered apart from promotions, so that neither cancels the other."""
    if endpoint.access_run and run.is_before(db.get_one(RunRow, endpoint.access_run)):
        return
    endpoint.access_run = run.id
    if endpoint.is_open != is_open:
        endpoint.is_open, action = is_open, EndpointAction.OPEN if is_open else EndpointAction.CLOSE
        db.add(EndpointChangeRow(name=endpoint.name, action=action, submission_id=None, run=run.id))


def _set_evals(db: Session, run: RunRow, request: EndpointRequest, settings: Settings) -> None:
    """Limits that are given replace those that the endpoint had for that suite."""
    change, names = EndpointChangeRow, {rule.suite for rule in request.evals}
    earlier = select(RunRow, change.evals).join(change).where(change.name == request.endpoint)
    for other, changed in db.execute(earlier.where(change.action.in_(EVAL_ACTIONS))):
        if other is run:
            return
        if run.is_before(other) and names & {each.partition(" ")[0] for each in changed}:
            raise overtaken_by(other, f"the endpoint {request.endpoint}")
    check_request(db, request, run.user_name, run.requested_at, settings)
    endpoint = db.get_one(EndpointRow, request.endpoint)
    added = request.evals if request.action is EndpointAction.REQUIRE_EVALS else ()
    endpoint.evals = (*(rule for rule in endpoint.evals if rule.suite not in names), *added)
    db.add(change(name=endpoint.name, action=request.action, evals=tuple(map(str, added or sorted(names))), run=run.id))
