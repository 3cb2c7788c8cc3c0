"""Reads one submission, and what is left to do for it."""

from slipway.core.errors import SlipwayError
from slipway.core.ticket import Ticket
from slipway.ledger.database import Ledger
from slipway.ledger.runs.requests import overtaken_error
from slipway.ledger.runs.tickets import find, find_held, require_held, require_live
from slipway.ledger.tables import RunRow, SubmissionRow
from slipway.planning.plan import Plan
from slipway.settings import Settings


def live_submission(ledger: Ledger, ticket: Ticket) -> SubmissionRow:
    """Raises `cancelled` unless this attempt owns the submission, and it is pending or deployed."""
    with ledger.reading() as db:
        return require_live(db, ticket)


def held_submission(ledger: Ledger, ticket: Ticket) -> SubmissionRow | None:
    with ledger.reading() as db:
        return find_held(db, ticket)


def pinned_plan(ledger: Ledger, ticket: Ticket) -> Plan:
    with ledger.reading() as db:
        plan = require_held(db, ticket).plan
    assert plan
    return plan


def submission_row(ledger: Ledger, submission_id: str) -> SubmissionRow | None:
    with ledger.reading() as db:
        return find(db, submission_id)


def interruption(ledger: Ledger, ticket: Ticket, settings: Settings) -> SlipwayError | None:
    """The error for a teardown run whose submission a later request took over before the cleanup had finished."""
    with ledger.reading() as db:
        run = db.get_one(RunRow, ticket.run)
        if run.submission_id is None or run.cleaned_up or find_held(db, ticket):
            return None
        return overtaken_error(db, run, run.submission_id, settings)


def made_nothing(ledger: Ledger, ticket: Ticket) -> bool:
    """True if no pod, service or object can exist for the run: it has no submission, or one that never had a plan."""
    with ledger.reading() as db:
        row = find_held(db, ticket)
        return ticket.submission_id is None or (row is not None and row.plan is None)


def needs_cleanup(ledger: Ledger, ticket: Ticket) -> bool:
    """True if the run holds a submission whose cleanup has begun and not finished."""
    with ledger.reading() as db:
        return bool((row := find_held(db, ticket)) and row.closing)
