"""What is needed to call a service: the routing table, and the tokens that derive from the installation's secret.

The gateway reads the table every second, so these queries load only the columns that they need.
"""

from collections import defaultdict
from urllib.parse import urlsplit

from sqlalchemy import JSON, select, type_coerce
from sqlalchemy.dialects.postgresql import insert
from sqlalchemy.orm import Session

from slipway.accounts.keys import PAGES_KEY
from slipway.accounts.rights import team_owner
from slipway.core.errors import Code, SlipwayError
from slipway.ledger.accounts.quotas import reservations
from slipway.ledger.database import Ledger
from slipway.ledger.serving.endpoint_queries import all_weights
from slipway.ledger.tables import (
    ArenaRow,
    CanaryRow,
    EndpointRow,
    EntrantRow,
    GatewayConfigRow,
    KeyRow,
    SecretRow,
    ServiceRow,
    SubmissionRow,
    TeamMemberRow,
)
from slipway.serving.access import SUBMISSION, TOKEN, service_token
from slipway.serving.canary import CanaryState
from slipway.serving.gateway_config import GatewayConfig
from slipway.serving.routing import ArenaRoute, Backend, Grant, Route, RoutingTable, RunningCanary
from slipway.serving.sleep import Tenancy
from slipway.settings import Settings
from slipway.submission.status import LIVE


def secret(db: Session) -> str:
    return db.scalars(select(SecretRow.value)).one()


def headers_for(ledger: Ledger, row: SubmissionRow) -> dict[str, str]:
    """With which the gate calls its service."""
    return {TOKEN: token_of(ledger, row.service_name), SUBMISSION: row.id}


def token_of(ledger: Ledger, service_name: str) -> str:
    with ledger.reading() as db:
        return service_token(secret(db), service_name)


def publish_config(ledger: Ledger, settings: Settings) -> None:
    config = GatewayConfig.of(settings)
    with ledger.writing_own_rows() as db:
        if db.scalar(select(type_coerce(GatewayConfigRow.config, JSON))) != config.model_dump(mode="json"):
            new = insert(GatewayConfigRow).values(id=1, config=config)
            db.execute(new.on_conflict_do_update(index_elements=["id"], set_={"config": new.excluded.config}))


def read_table(ledger: Ledger) -> RoutingTable:
    with ledger.reading() as db:
        if not (config := db.scalar(select(GatewayConfigRow.config))):
            message = "The ledger does not have Airflow's settings yet."
            raise SlipwayError(Code.INTERNAL_ERROR, message, "Run `slipway migrate`.")
        backends, submissions = _submissions(db)
        endpoints, hosts = _endpoints(db)
        grants, page_grants = _grants(db, config)
        rest = hosts, _tenancies(db), _arenas(db, backends)
        return RoutingTable(secret(db), config, grants, page_grants, backends, submissions, endpoints, *rest)


def _grants(db: Session, config: GatewayConfig) -> tuple[dict[str, Grant], dict[int, Grant]]:
    teams, row = defaultdict(list), KeyRow
    for team, user in db.execute(select(TeamMemberRow.team, TeamMemberRow.user_name)):
        teams[user].append(team_owner(team))
    scope = row.models, row.created_at, row.expires_at, row.requests_per_minute, row.tokens_per_minute
    by_digest, of_pages = {}, {}
    for digest, name, key_id, owner, *rest in db.execute(
        select(row.digest, row.name, row.id, row.owner, *scope).filter_by(revoked_at=None)
    ):
        manages_all, is_from_pages = owner in config.admins or not config.owners_only, name == PAGES_KEY
        grant = Grant._make((key_id, frozenset([owner, *teams[owner]]), *rest, manages_all, is_from_pages))
        if is_from_pages:
            of_pages[key_id] = grant
        else:
            by_digest[digest] = grant
    return by_digest, of_pages


def _submissions(db: Session) -> tuple[dict[str, Backend], dict[str, Route]]:
    row, stress = SubmissionRow, type_coerce(SubmissionRow.stress, JSON)
    served = row.id, ServiceRow.name, ServiceRow.attempt, ServiceRow.url, stress["concurrency"], stress["abilities"]
    query = select(row.owner, row.created_at, *served, row.number).join_from(row, ServiceRow)
    found = db.execute(query.where(row.should_serve)).all()
    routes = {name: Route(name, owner, since, {name: 1}) for owner, since, name, *_ in found}
    return {each.id: Backend._make(each[2:]) for each in found}, routes


def _tenancies(db: Session) -> dict[str, Tenancy]:
    attached = set(db.scalars(select(SubmissionRow.id).filter_by(attached=True).where(SubmissionRow.status.in_(LIVE))))
    by_service = defaultdict(list)
    for each in reservations(db):
        by_service[each.service].append(each)
    return {
        name: Tenancy(min((each.may_sleep for each in own if each.submission_id in attached), default=None), tuple(own))
        for name, own in by_service.items()
    }


def _endpoints(db: Session) -> tuple[dict[str, Route], dict[str, str]]:
    row, canary = EndpointRow, CanaryRow
    running = select(canary.name, canary.run, canary.candidate, canary.incumbent, canary.deadline)
    canaries = {
        name: RunningCanary._make(rest) for name, *rest in db.execute(running.filter_by(state=CanaryState.RUNNING))
    }
    query = select(row.name, row.url, row.owner, row.created_at, row.is_open, row.text).where(
        row.submission_id.is_not(None)
    )
    weights, found = all_weights(db), db.execute(query).all()
    routes = {
        name: Route(name, owner, since, weights[name], is_open, canaries.get(name), text, is_endpoint=True)
        for name, _, owner, since, is_open, text in found
    }
    return routes, {urlsplit(each.url).netloc.lower(): each.name for each in found if each.url}


def _arenas(db: Session, backends: dict[str, Backend]) -> dict[str, ArenaRoute]:
    found = db.execute(select(ArenaRow.name, ArenaRow.owner, ArenaRow.created_at))
    arenas, row = {name: ArenaRoute(Route(name, owner, since, {}), {}) for name, owner, since in found}, EntrantRow
    members = select(row.arena, row.submission_id, row.points, row.error).filter_by(retired_at=None)
    for arena, member, points, error in db.execute(members):
        if member in backends:
            arenas[arena].members[member] = points, error
    return arenas
