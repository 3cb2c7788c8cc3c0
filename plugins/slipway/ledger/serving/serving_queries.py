"""Reads what should be serving, and the endpoints with their history."""

from dataclasses import dataclass

from sqlalchemy import Select, select
from sqlalchemy.orm import Session, load_only

from slipway.core.ticket import Ticket
from slipway.ledger.database import Ledger
from slipway.ledger.tables import EndpointChangeRow, EndpointRow, RunRow, ServiceRow, SubmissionRow
from slipway.serving.endpoints import Endpoint, EndpointChange, EndpointDetail
from slipway.submission.status import Status

_HISTORY = 100


@dataclass(frozen=True)
class Wanted:
    services: list[tuple[SubmissionRow, Ticket]]
    """Each submission whose service should exist, with the ticket of the attempt that asked for it."""
    endpoints: list[EndpointRow]
    """Deleted ones too, whose Services should not exist."""
    may_select: set[tuple[str, str]]
    """Each endpoint that is in the middle of a move, paired with every submission that it has pointed to."""
    promoted: dict[str, str]
    """Every service that an endpoint leads to, whichever submission was asked about, with its submission's id."""


def read_wanted(ledger: Ledger, submission_id: str | None) -> Wanted:
    """Of one submission, with the endpoints that point to it or are leaving it. With None, of all."""
    services = select(SubmissionRow, RunRow.run_id).join(RunRow, RunRow.id == SubmissionRow.deploy_run)
    services = services.join(ServiceRow, SubmissionRow.service).where(ServiceRow.attempt.is_not(None))
    endpoints = select(EndpointRow).order_by(EndpointRow.name)
    moving = select(EndpointChangeRow.name, EndpointChangeRow.submission_id).join(EndpointRow).distinct()
    moving = moving.where(EndpointRow.applied_generation < EndpointRow.generation)
    promoted = select(ServiceRow.name, SubmissionRow.id).join_from(SubmissionRow, ServiceRow)
    promoted = promoted.join(EndpointRow, EndpointRow.submission_id == SubmissionRow.id)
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
            promoted=dict(db.execute(promoted.where(ServiceRow.attempt.is_not(None))).all()),
        )


def deployed_services(ledger: Ledger, submission_id: str | None) -> list[ServiceRow]:
    """Of one submission, or of all."""
    query = select(ServiceRow).join(SubmissionRow).where(ServiceRow.attempt.is_not(None))
    query = query.where(SubmissionRow.status == Status.DEPLOYED, SubmissionRow.closing.is_(None))
    with ledger.reading() as db:
        return list(db.scalars(query.where(SubmissionRow.id == submission_id) if submission_id else query))


def pointing_to(db: Session, submission_id: str) -> list[EndpointRow]:
    return list(db.scalars(select(EndpointRow).filter_by(submission_id=submission_id).order_by(EndpointRow.name)))


def list_endpoints(ledger: Ledger) -> list[Endpoint]:
    with ledger.reading() as db:
        return [_describe(*found) for found in db.execute(_with_submissions().order_by(EndpointRow.name))]


def endpoint_detail(ledger: Ledger, name: str) -> EndpointDetail | None:
    changes = select(EndpointChangeRow, RunRow).join(RunRow).where(EndpointChangeRow.name == name)
    with ledger.reading() as db:
        if not (found := db.execute(_with_submissions().where(EndpointRow.name == name)).first()):
            return None
        history = tuple(
            EndpointChange(
                action=change.action,
                submission_id=change.submission_id,
                at=change.at,
                by=f"{run.dag_id}/{run.run_id}",
                user=run.user_name,
            )
            for change, run in db.execute(changes.order_by(EndpointChangeRow.id.desc()).limit(_HISTORY))
        )
        return EndpointDetail(**dict(_describe(*found)), history=history)


def _with_submissions() -> Select[EndpointRow, SubmissionRow]:
    columns = load_only(SubmissionRow.status, SubmissionRow.closing)
    on = SubmissionRow.id == EndpointRow.submission_id
    return select(EndpointRow, SubmissionRow).join(SubmissionRow, on).options(columns)


def _describe(endpoint: EndpointRow, row: SubmissionRow) -> Endpoint:
    is_applied = endpoint.applied_generation == endpoint.generation
    return Endpoint(
        name=endpoint.name,
        url=endpoint.url,
        submission_id=str(endpoint.submission_id),
        previous=endpoint.previous,
        serving=is_applied and row.is_serving,
    )
