"""What should be serving, as the reconciler reads it."""

from dataclasses import dataclass

from sqlalchemy import select

from slipway.core.ticket import Ticket
from slipway.ledger.database import Ledger
from slipway.ledger.tables import EndpointChangeRow, EndpointRow, RunRow, ServiceRow, SubmissionRow


@dataclass(frozen=True)
class Wanted:
    services: list[tuple[SubmissionRow, Ticket]]
    """Each submission whose service should exist, with the ticket of the attempt that asked for it."""
    endpoints: list[EndpointRow]
    """Deleted ones too, whose Services should not exist."""
    may_select: set[tuple[str, str]]
    """Each endpoint that is in the middle of a move, paired with every submission that it has pointed to."""


def read_wanted(ledger: Ledger, submission_id: str | None) -> Wanted:
    """Of one submission, with the endpoints that point to it or are leaving it. With None, of all."""
    services = select(SubmissionRow, RunRow.run_id).join(RunRow, RunRow.id == SubmissionRow.deploy_run)
    services = services.join(ServiceRow, SubmissionRow.service).where(ServiceRow.attempt.is_not(None))
    endpoints = select(EndpointRow).order_by(EndpointRow.name)
    moving = select(EndpointChangeRow.name, EndpointChangeRow.submission_id).join(EndpointRow).distinct()
    moving = moving.where(EndpointRow.applied_generation < EndpointRow.generation)
    if submission_id:
        services = services.where(SubmissionRow.id == submission_id)
        moving = moving.where(EndpointChangeRow.submission_id == submission_id)
        is_leaving = EndpointRow.name.in_(select(moving.subquery().c.name))
        endpoints = endpoints.where((EndpointRow.submission_id == submission_id) | is_leaving)
    with ledger.reading() as db:
        return Wanted(
            services=[
                (row, Ticket(run=row.deploy_run, run_id=run_id, submission_id=row.id, attempt=row.attempt))
                for row, run_id in db.execute(services.order_by(SubmissionRow.id))
            ],
            endpoints=list(db.scalars(endpoints)),
            may_select={(name, target) for name, target in db.execute(moving) if target},
        )
