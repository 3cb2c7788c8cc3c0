"""Reads the gateway's routing table. It does so every second, so it loads columns and not whole rows."""

from urllib.parse import urlsplit

from sqlalchemy import JSON, select, type_coerce
from sqlalchemy.orm import Session

from slipway.ledger.database import Ledger
from slipway.ledger.serving.endpoint_queries import all_weights
from slipway.ledger.serving.service_tokens import secret
from slipway.ledger.tables import ArenaRow, CanaryRow, EndpointRow, EntrantRow, KeyRow, ServiceRow, SubmissionRow
from slipway.serving.canary import CanaryState
from slipway.serving.routing import ArenaRoute, Backend, Grant, Route, RoutingTable
from slipway.serving.sleep import Tenancy
from slipway.submission.status import LIVE


def read_table(ledger: Ledger) -> RoutingTable:
    with ledger.reading() as db:
        backends, submissions = _submissions(db)
        endpoints, hosts = _endpoints(db)
        rest = hosts, _tenancies(db), _arenas(db, backends)
        return RoutingTable(secret(db), _grants(db), backends, submissions, endpoints, *rest)


def _grants(db: Session) -> dict[str, Grant]:
    query = select(KeyRow.digest, *(getattr(KeyRow, name) for name in Grant._fields)).filter_by(revoked_at=None)
    return {digest: Grant(*values) for digest, *values in db.execute(query)}


def _submissions(db: Session) -> tuple[dict[str, Backend], dict[str, Route]]:
    row, stress = SubmissionRow, type_coerce(SubmissionRow.stress, JSON)
    served = row.id, ServiceRow.name, ServiceRow.attempt, ServiceRow.url, stress["concurrency"], stress["abilities"]
    query = select(row.submitted_by, row.created_at, *served, row.number).join_from(row, ServiceRow)
    found = db.execute(query.where(row.should_serve)).all()
    routes = {name: Route(name, owner, since, {name: 1}) for owner, since, name, *_ in found}
    return {each.id: Backend._make(each[2:]) for each in found}, routes


def _tenancies(db: Session) -> dict[str, Tenancy]:
    row, found = SubmissionRow, dict[str, Tenancy]()
    query = select(row.service_name, row.developer_uid, row.reserved_gpus, row.attached, row.may_sleep)
    for name, developer, gpus, attached, may_sleep in db.execute(query.where(row.status.in_(LIVE))):
        before = found.get(name, Tenancy(None, {}))
        sleeps = (may_sleep and before.may_sleep is not False) if attached else before.may_sleep
        found[name] = Tenancy(sleeps, {**before.gpus, developer: max(gpus, before.gpus.get(developer, 0))})
    return found


def _endpoints(db: Session) -> tuple[dict[str, Route], dict[str, str]]:
    row, is_running = EndpointRow, (CanaryRow.name == EndpointRow.name) & (CanaryRow.state == CanaryState.RUNNING)
    query = (
        select(
            row.name,
            row.url,
            SubmissionRow.submitted_by,
            row.created_at,
            row.is_open,
            CanaryRow.run,
            CanaryRow.candidate,
        )
        .join_from(row, SubmissionRow, SubmissionRow.id == row.submission_id)
        .outerjoin(CanaryRow, is_running)
    )
    weights, found = all_weights(db), db.execute(query).all()
    routes = {name: Route._make((name, owner, since, weights[name], *rest)) for name, _, owner, since, *rest in found}
    return routes, {urlsplit(each.url).netloc.lower(): each.name for each in found if each.url}


def _arenas(db: Session, backends: dict[str, Backend]) -> dict[str, ArenaRoute]:
    found = db.execute(select(ArenaRow.name, ArenaRow.owner, ArenaRow.created_at))
    arenas, row = {name: ArenaRoute(Route(name, owner, since, {}), {}) for name, owner, since in found}, EntrantRow
    members = select(row.arena, row.submission_id, row.points, row.error).filter_by(retired_at=None)
    for arena, member, points, error in db.execute(members):
        if member in backends:
            arenas[arena].members[member] = points, error
    return arenas
