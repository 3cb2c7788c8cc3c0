"""Reads what should be serving."""

from dataclasses import dataclass

from sqlalchemy import case, func, select

from slipway.core.ticket import Ticket
from slipway.ledger.database import Ledger
from slipway.ledger.serving.routing_queries import secret
from slipway.ledger.tables import (
    EndpointChangeRow,
    EndpointRow,
    RunRow,
    ServiceRow,
    SubmissionRow,
    TargetRow,
)
from slipway.planning.plan import Plan
from slipway.serving.service import Replicas
from slipway.submission.status import Status

_IS_ATTACHED = SubmissionRow.attached & ServiceRow.attempt.is_not(None)  # The second lets an index be used.
_LABELLED_AS = case((ServiceRow.pool.is_(None), SubmissionRow.id), else_=ServiceRow.name)


@dataclass(frozen=True)
class Hosting:
    """A service that should exist."""

    service: ServiceRow
    members: list[SubmissionRow]
    ticket: Ticket
    """For its labels. A shared service has its own name there, in place of a submission's id."""

    @property
    def name(self) -> str:
        return self.service.name

    @property
    def plan(self) -> Plan:
        assert self.members[0].plan
        return self.members[0].plan

    @property
    def replicas(self) -> Replicas | None:
        """The most that any member asks for."""
        asked = [each for row in self.members if (each := Replicas() if row.on_trial else row.replicas)]
        return Replicas(min=max(each.min for each in asked), max=max(each.max for each in asked)) if asked else None

    @property
    def concurrency(self) -> int | None:
        return max((row.stress.concurrency or 0 for row in self.members if row.stress), default=0) or None

    @property
    def is_deployed(self) -> bool:
        return any(row.should_serve for row in self.members)

    @property
    def may_sleep(self) -> bool:
        return all(row.may_sleep for row in self.members)


@dataclass(frozen=True)
class Wanted:
    services: list[Hosting]
    endpoints: list[EndpointRow]
    """Deleted ones too, whose Services should not exist."""
    promoted: dict[str, str]
    """Every service that an endpoint leads to, whichever submission was asked about, with the id in its labels."""
    secret: str


def read_wanted(ledger: Ledger, submission_id: str | None) -> Wanted:
    """Of one submission, with its endpoints and any whose Service is still to be made or deleted. With None, of all.

    A shared service is not its submissions'. It goes by its own name.
    """
    services = select(SubmissionRow, RunRow.run_id).join(RunRow, RunRow.id == SubmissionRow.deploy_run)
    services = services.join(ServiceRow, SubmissionRow.service).where(_IS_ATTACHED)
    endpoints = select(EndpointRow).order_by(EndpointRow.name)
    promoted = select(ServiceRow.name, _LABELLED_AS).join_from(SubmissionRow, ServiceRow)
    promoted = promoted.join(TargetRow, TargetRow.submission_id == SubmissionRow.id)
    if submission_id:
        services = services.where(_LABELLED_AS.in_([submission_id]))
        was_its = EndpointRow.name.in_(select(EndpointChangeRow.name).filter_by(submission_id=submission_id))
        is_its = EndpointRow.name.in_(select(TargetRow.name).filter_by(submission_id=submission_id))
        endpoints = endpoints.where(is_its | (was_its & (EndpointRow.applied_generation < EndpointRow.generation)))
    with ledger.reading() as db:
        hostings: dict[str, Hosting] = {}
        for row, run_id in db.execute(services.order_by(SubmissionRow.number)):
            labels = {"submission_id": row.shared_service or row.id, "attempt": row.service.attempt}
            ticket = Ticket(run=row.deploy_run, run_id=run_id, **labels)
            hostings.setdefault(row.service_name, Hosting(row.service, [], ticket)).members.append(row)
        return Wanted(
            services=[hosting for _, hosting in sorted(hostings.items())],
            endpoints=list(db.scalars(endpoints)),
            promoted=dict(db.execute(promoted.where(_IS_ATTACHED)).all()),
            secret=secret(db),
        )


def shared_service_of(ledger: Ledger, submission_id: str) -> ServiceRow | None:
    query = select(ServiceRow).join(SubmissionRow).where(SubmissionRow.id == submission_id)
    with ledger.reading() as db:
        return db.scalar(query.where(ServiceRow.pool.is_not(None)))


def has_deployed_neighbours(ledger: Ledger, row: SubmissionRow) -> bool:
    others = select(SubmissionRow.id).filter_by(service_name=row.service_name, attached=True, status=Status.DEPLOYED)
    with ledger.reading() as db:
        return db.scalar(others.where(SubmissionRow.id != row.id).limit(1)) is not None


def deployed_services(ledger: Ledger, submission_id: str | None) -> list[tuple[ServiceRow, bool]]:
    """Of one submission, or of all. With each, whether it may sleep."""
    query = select(ServiceRow, func.bool_and(SubmissionRow.may_sleep)).join(SubmissionRow).where(_IS_ATTACHED)
    query = query.group_by(ServiceRow.name).having(func.bool_or(SubmissionRow.status == Status.DEPLOYED))
    its_own = ServiceRow.name.in_(select(SubmissionRow.service_name).filter_by(id=submission_id).correlate(None))
    with ledger.reading() as db:
        return [(service, sleeps) for service, sleeps in db.execute(query.where(its_own) if submission_id else query)]
