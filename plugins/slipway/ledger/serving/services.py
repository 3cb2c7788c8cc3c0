"""What runs ask of a service: that it exists, and with how many replicas. The reconciler makes it so."""

from sqlalchemy.orm import Session

from slipway.core.errors import Code, SlipwayError
from slipway.core.ticket import Ticket
from slipway.ledger.accounts.quotas import check_gpu_quota, reserve_gpus
from slipway.ledger.accounts.teams import rights_of
from slipway.ledger.database import Ledger
from slipway.ledger.runs.tickets import (
    overtaken_by,
    require_deployed,
    require_found,
    require_latest_apply,
    require_live,
    ticket_of,
)
from slipway.ledger.serving import members
from slipway.ledger.tables import RunRow, SubmissionRow
from slipway.planning.plan import CacheNeed
from slipway.planning.sizing import with_cache_needs
from slipway.serving.service import SCALES_ON_CPU, Replicas, default_replicas, scaling_warnings
from slipway.settings import Settings


def reserve(ledger: Ledger, ticket: Ticket, settings: Settings) -> None:
    """Checks the GPU quotas. A redeploy comes back with the replicas that it last had.

    A submission that shares must have claimed its builds, which decide its service.
    """
    with ledger.writing() as db:
        _reserve(db, require_live(db, ticket), settings)


def resize(ledger: Ledger, ticket: Ticket, needs: tuple[CacheNeed, ...], settings: Settings) -> None:
    """By vLLM's own plan for the cache, within the quotas. One that has had a service keeps the size that it had."""
    with ledger.writing() as db:
        row = require_live(db, ticket)
        if row.plan and not (row.attached or row.deployed_at):
            row.plan = with_cache_needs(row.plan, needs, settings)
            _reserve(db, row, settings)


def _reserve(db: Session, row: SubmissionRow, settings: Settings) -> None:
    if row.served.placement == "shared" and not row.attached:
        members.choose_shared_service(db, row, settings)
    asked = row.content.min_replicas, row.content.max_replicas
    _ask_for(db, row, row.replicas or default_replicas(settings).overridden(*asked), settings)


def start(ledger: Ledger, ticket: Ticket) -> None:
    with ledger.writing() as db:
        members.attach(db, require_live(db, ticket))


def stop(ledger: Ledger, ticket: Ticket) -> None:
    """For a service that did not start, so that the task's next try gets a new one, unless others need this."""
    with ledger.writing() as db:
        members.leave(db, row := require_live(db, ticket))
        members.forget_if_ended(row.service)


def scale(ledger: Ledger, ticket: Ticket, submission_id: str, replicas: Replicas, settings: Settings) -> Ticket:
    with ledger.writing() as db:
        run = db.get_one(RunRow, ticket.run)
        require_latest_apply(db, run)
        row = check_request(db, submission_id, replicas, run.user_name, settings)
        if row.scale_run and run.is_before(later := db.get_one(RunRow, row.scale_run)):
            raise overtaken_by(later, submission_id)
        _ask_for(db, row, replicas, settings)
        row.scale_run, run.submission_id, run.failure = run.id, row.id, None
        return ticket_of(run)


def check_request(
    db: Session, submission_id: str, replicas: Replicas, user: str | None, settings: Settings
) -> SubmissionRow:
    if replicas.min < 0 or not max(1, replicas.min) <= replicas.max <= settings.replica_limit:
        message = f"A service may have 0 to {settings.replica_limit} replicas, the least number first."
        raise SlipwayError(Code.INVALID_SUBMISSION, message, "Stay within that. For none at all, deactivate it.")
    row = require_deployed(require_found(db, submission_id))
    rights_of(db, user, settings).require_may_manage(row.id, row.owner)
    check_gpu_quota(db, row, replicas, settings)
    return row


def _ask_for(db: Session, row: SubmissionRow, replicas: Replicas, settings: Settings) -> None:
    reserve_gpus(db, row, replicas, settings)
    members.record_stay(db, row)
    others = (warning for warning in row.warnings if warning.code != SCALES_ON_CPU.code)
    row.warnings = (*others, *scaling_warnings(replicas, settings))
