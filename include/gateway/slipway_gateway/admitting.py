"""Decides whether a key may call a model. It does no I/O."""

import hmac
from datetime import UTC, datetime

from slipway.accounts.keys import digest_of
from slipway.serving.access import service_token, token_digest
from slipway.serving.routing import ArenaRoute, Grant, Route, RoutingTable
from slipway_gateway.addresses import Address
from slipway_gateway.refusals import no_key, no_model


def grant_of(table: RoutingTable, authorization: str) -> Grant | None:
    scheme, _, key = authorization.partition(" ")
    grant = table.grants.get(digest_of(key.strip())) if scheme.lower() == "bearer" else None
    return None if grant and grant.expires_at and grant.expires_at <= datetime.now(UTC) else grant


def require_key(grant: Grant | None) -> Grant:
    if grant is None:
        raise no_key()
    return grant


def admit(table: RoutingTable, grant: Grant | None, address: Address, named: str) -> Route:
    """An open endpoint takes any key or none, since clients that are given no key send a made-up one."""
    kind, name = address.own or (None, named)
    endpoint = table.endpoints.get(name) if kind != "submissions" else None
    route = endpoint or (table.submissions.get(name) if kind != "endpoints" else None)
    if route and may_call(grant, route):
        return route
    raise no_model(name) if grant else no_key()


def admit_to_arena(table: RoutingTable, grant: Grant | None, name: str) -> ArenaRoute:
    if (arena := table.arenas.get(name)) and may_call(grant, arena.route):
        return arena
    raise no_model(name, "arena") if grant else no_key()


def own_call(table: RoutingTable, address: Address, token: str | None) -> Route | None:
    """Airflow's chat with a submission that may be asleep. It shows that service's token in place of a key."""
    kind, name = address.own or (None, "")
    if not (token and kind == "submissions" and (backend := table.backends.get(name))):
        return None
    is_its_own = hmac.compare_digest(token_digest(token), token_digest(service_token(table.secret, backend.service)))
    return table.submissions[name] if is_its_own else None


def may_call(grant: Grant | None, route: Route) -> bool:
    return route.is_open or (grant is not None and grant.opens(route))


def callable_routes(table: RoutingTable, grant: Grant | None) -> list[Route]:
    require_key(grant)
    return [route for _, route in sorted({**table.submissions, **table.endpoints}.items()) if may_call(grant, route)]
