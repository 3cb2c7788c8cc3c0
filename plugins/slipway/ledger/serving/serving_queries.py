"""Reads what should be serving, and the endpoints with their history."""

from dataclasses import dataclass

from sqlalchemy import ColumnElement, Select, select
from sqlalchemy.orm import Session, load_only

from slipway.core.ticket import Ticket
from slipway.ledger.database import Ledger
from slipway.ledger.serving import canary_queries
from slipway.ledger.tables import (
    CanaryRow,
    EndpointChangeRow,
    EndpointRow,
    RunRow,
    SecretRow,
    ServiceRow,
    SubmissionRow,
    TargetRow,
)
from slipway.serving.access import service_token
from slipway.serving.canary import CanaryState
from slipway.serving.endpoints import Endpoint, EndpointChange, EndpointDetail
from slipway.submission.status import Status

_HISTORY = 100


@dataclass(frozen=True)
class Wanted:
    services: list[tuple[SubmissionRow, Ticket]]
    """Each submission whose service should exist, with the ticket of the attempt that asked for it."""
    endpoints: list[EndpointRow]
    """Deleted ones too, whose Services should not exist."""
    promoted: dict[str, str]
    """Every service that an endpoint leads to, whichever submission was asked about, with its submission's id."""
    secret: str


def read_wanted(ledger: Ledger, submission_id: str | None) -> Wanted:
    """Of one submission, with its endpoints and any whose Service is still to be made or deleted. With None, of all."""
    services = select(SubmissionRow, RunRow.run_id).join(RunRow, RunRow.id == SubmissionRow.deploy_run)
    services = services.join(ServiceRow, SubmissionRow.service).where(ServiceRow.attempt.is_not(None))
    endpoints = select(EndpointRow).order_by(EndpointRow.name)
    promoted = select(ServiceRow.name, SubmissionRow.id).join_from(SubmissionRow, ServiceRow)
    promoted = promoted.join(TargetRow, TargetRow.submission_id == SubmissionRow.id)
    if submission_id:
        services = services.where(SubmissionRow.id == submission_id)
        was_its = EndpointRow.name.in_(select(EndpointChangeRow.name).filter_by(submission_id=submission_id))
        is_its = EndpointRow.name.in_(select(TargetRow.name).filter_by(submission_id=submission_id))
        endpoints = endpoints.where(is_its | (was_its & (EndpointRow.applied_generation < EndpointRow.generation)))
    with ledger.reading() as db:
        return Wanted(
            services=[
                (row, Ticket(run=row.deploy_run, run_id=run_id, submission_id=row.id, attempt=row.attempt))
                for row, run_id in db.execute(services.order_by(SubmissionRow.id))
            ],
            endpoints=list(db.scalars(endpoints)),
            promoted=dict(db.execute(promoted.where(ServiceRow.attempt.is_not(None))).all()),
            secret=secret(db),
        )


def secret(db: Session) -> str:
    return db.scalars(select(SecretRow.value)).one()


def token_of(ledger: Ledger, service_name: str) -> str:
    with ledger.reading() as db:
        return service_token(secret(db), service_name)


def deployed_services(ledger: Ledger, submission_id: str | None) -> list[ServiceRow]:
    """Of one submission, or of all."""
    query = select(ServiceRow).join(SubmissionRow).where(ServiceRow.attempt.is_not(None))
    query = query.where(SubmissionRow.status == Status.DEPLOYED, SubmissionRow.closing.is_(None))
    with ledger.reading() as db:
        return list(db.scalars(query.where(SubmissionRow.id == submission_id) if submission_id else query))


def pointing_to(db: Session, submission_id: str) -> list[EndpointRow]:
    query = select(EndpointRow).join(TargetRow).where(TargetRow.submission_id == submission_id)
    return list(db.scalars(query.order_by(EndpointRow.name)))


def weights_of(db: Session, name: str) -> dict[str, int]:
    """The heaviest first."""
    return all_weights(db, TargetRow.name == name).get(name, {})


def all_weights(db: Session, *chosen: ColumnElement[bool]) -> dict[str, dict[str, int]]:
    query = select(TargetRow.name, TargetRow.submission_id, TargetRow.weight).where(*chosen)
    weights: dict[str, dict[str, int]] = {}
    for name, target, weight in db.execute(query.order_by(TargetRow.weight.desc(), TargetRow.submission_id)):
        weights.setdefault(name, {})[target] = weight
    return weights


def running_canary(db: Session, name: str) -> CanaryRow | None:
    return db.scalar(select(CanaryRow).filter_by(name=name, state=CanaryState.RUNNING))


def list_endpoints(ledger: Ledger) -> list[Endpoint]:
    with ledger.reading() as db:
        weights, found = all_weights(db), db.execute(_with_submissions().order_by(EndpointRow.name))
        return [_describe(endpoint, row, weights[endpoint.name]) for endpoint, row in found]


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
        return EndpointDetail(
            **dict(_describe(found[0], found[1], weights_of(db, name))),
            history=history,
            canary=canary_queries.latest(db, name),
        )


def _with_submissions() -> Select[EndpointRow, SubmissionRow]:
    columns = load_only(SubmissionRow.status, SubmissionRow.closing)
    on = SubmissionRow.id == EndpointRow.submission_id
    return select(EndpointRow, SubmissionRow).join(SubmissionRow, on).options(columns)


def _describe(endpoint: EndpointRow, row: SubmissionRow, weights: dict[str, int]) -> Endpoint:
    is_applied = endpoint.applied_generation == endpoint.generation
    return Endpoint(
        name=endpoint.name,
        url=endpoint.url,
        submission_id=str(endpoint.submission_id),
        previous=endpoint.previous,
        serving=is_applied and row.is_serving,
        weights=weights,
        open=endpoint.is_open,
    )
