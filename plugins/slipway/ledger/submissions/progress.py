"""What a run records on its way from admitted to deployed."""

from slipway.core.errors import Code, SlipwayError
from slipway.core.findings import Finding
from slipway.core.ticket import Ticket
from slipway.evaluation.stress import Stress
from slipway.ledger.arenas import arenas
from slipway.ledger.database import Ledger
from slipway.ledger.runs.tickets import require_held, require_live
from slipway.ledger.serving import endpoints, members
from slipway.ledger.submissions import lifecycle
from slipway.planning.plan import Plan
from slipway.settings import Settings
from slipway.submission.status import Status


def pin_plan(ledger: Ledger, ticket: Ticket, plan: Plan | None, warnings: tuple[Finding, ...]) -> Plan | None:
    """Stores the plan unless there is one already, and returns the one that is stored."""
    with ledger.writing() as db:
        row = require_live(db, ticket)
        if row.plan is None:
            row.plan = plan
            row.warnings = tuple(dict.fromkeys(row.warnings + warnings))
        return row.plan


def record_spec(ledger: Ledger, ticket: Ticket, uri: str) -> None:
    """Call this before writing the spec, so that a teardown knows of every spec that exists."""
    with ledger.writing() as db:
        row = require_live(db, ticket)
        row.spec_uris = tuple(dict.fromkeys((*row.spec_uris, uri)))


def record_stress(ledger: Ledger, ticket: Ticket, stress: Stress) -> None:
    with ledger.writing() as db:
        row = require_held(db, ticket)
        row.stress, row.on_trial = stress, not stress.passed
        members.record_stay(db, row)


def record_warning(ledger: Ledger, ticket: Ticket, warning: Finding) -> None:
    with ledger.writing() as db:
        row = require_live(db, ticket)
        row.warnings = tuple(dict.fromkeys((*row.warnings, warning)))


def publish(ledger: Ledger, ticket: Ticket, settings: Settings) -> None:
    with ledger.writing() as db:
        row = require_live(db, ticket)
        if not (row.attached and row.service.url and row.stress and row.stress.passed):
            message = f"{row.id} has not passed the gate in this run."
            raise SlipwayError(Code.INTERNAL_ERROR, message, "Clear stress_check.", permanent=True)
        if row.status is Status.PENDING:
            endpoints.follow_deployment(db, row, settings)
            arenas.follow_deployment(db, row, settings)
            lifecycle.publish(db, row)
