"""Which models a key may call and list. It does no I/O."""

import time
from datetime import UTC, datetime
from typing import Any

from slipway.accounts.keys import digest_of
from slipway.chat.protocol import DEFAULT_MODEL, described_model, listed_models
from slipway.serving.access import PageToken
from slipway.serving.routing import ArenaRoute, Grant, Route, RoutingTable
from slipway_gateway.addresses import Address
from slipway_gateway.refusals import no_key, no_model


def grant_of(table: RoutingTable, authorization: str) -> Grant | None:
    scheme, _, key = authorization.partition(" ")
    if scheme.lower() != "bearer":
        return None
    if grant := table.grants.get(digest_of(key.strip())):
        return None if grant.expires_at and grant.expires_at <= datetime.now(UTC) else grant
    token = PageToken.read(key.strip(), table.secret, time.time())
    grant = table.page_grants.get(token.key_id) if token else None
    return grant._replace(models=(token.model,)) if token and grant else None


def require_key(grant: Grant | None) -> Grant:
    if grant is None:
        raise no_key()
    return grant


def admit(table: RoutingTable, grant: Grant | None, address: Address, named: str) -> Route:
    """An open endpoint takes any key or none, since clients that are given no key send a made-up one."""
    kind, name = address.own or (None, named)
    endpoint = table.endpoints.get(name) if kind != "submissions" else None
    submission = table.submissions.get(name) if kind != "endpoints" else None
    routes = [route for route in (endpoint, submission) if route and may_call(grant, route)]
    if routes:  # Where both have the name, the one that the key is for comes before one that is merely open.
        return max(routes, key=lambda route: grant is not None and grant.opens(route)).at(datetime.now(UTC))
    raise no_model(name) if grant else no_key()


def admit_before_body(table: RoutingTable, grant: Grant | None, address: Address) -> Grant | None:
    """Refuses all that can be refused without the body, which may name the model."""
    if address.action != "call":
        require_key(grant)
    elif address.own or address.named:
        admit(table, grant, address, address.named or "")
    elif not (grant or any(route.is_open for route in table.endpoints.values())):
        raise no_key()
    return grant


def admit_to_arena(table: RoutingTable, grant: Grant | None, name: str) -> ArenaRoute:
    if (arena := table.arenas.get(name)) and may_call(grant, arena.route):
        return arena
    raise no_model(name, "arena") if grant else no_key()


def may_call(grant: Grant | None, route: Route) -> bool:
    return route.is_open or (grant is not None and grant.opens(route))


def callable_routes(table: RoutingTable, grant: Grant | None) -> list[Route]:
    require_key(grant)
    return [route for _, route in sorted({**table.submissions, **table.endpoints}.items()) if may_call(grant, route)]


def describe_models(table: RoutingTable, grant: Grant | None, address: Address) -> dict[str, Any]:
    def described(name: str, route: Route) -> dict[str, Any]:
        backend = table.backends.get(max(route.weights, key=lambda each: route.weights[each]))
        abilities = backend.abilities if backend else None
        model = described_model(name, int(route.since.timestamp()), abilities, is_ready=backend is not None)
        return model | ({"keeps_text": route.text.model_dump()} if route.text else {})

    if address.own:
        route = admit(table, grant, address, "")
        services = (table.backends[each].service for each in route.weights if each in table.backends)
        routes = dict.fromkeys(
            [route.name, *route.weights, *services, *table.config.model_aliases, DEFAULT_MODEL], route
        )
    elif address.named:
        routes = {address.named: admit(table, grant, address, address.named)}
    else:
        routes = {route.name: route for route in callable_routes(table, grant)}
    if not address.named:
        return listed_models([described(name, route) for name, route in routes.items()])
    if address.named not in routes:
        raise no_model(address.named)
    return described(address.named, routes[address.named])
