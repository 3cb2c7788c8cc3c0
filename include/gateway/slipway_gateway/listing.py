"""The models that a key may call, with the keys of both protocols. It asks no predictor."""

from collections.abc import Sequence
from typing import Any

from slipway.chat.protocol import DEFAULT_MODEL, described_model, listed_models
from slipway.serving.routing import Grant, Route, RoutingTable
from slipway_gateway.addresses import Address
from slipway_gateway.admitting import admit, callable_routes
from slipway_gateway.refusals import no_model


def describe_models(
    table: RoutingTable, grant: Grant | None, address: Address, aliases: Sequence[str]
) -> dict[str, Any]:
    def described(name: str, route: Route) -> dict[str, Any]:
        backend = table.backends.get(max(route.weights, key=lambda each: route.weights[each]))
        abilities = backend.abilities if backend else None
        return described_model(name, int(route.since.timestamp()), abilities, is_ready=backend is not None)

    if address.own:
        route = admit(table, grant, address, "")
        services = (table.backends[each].service for each in route.weights if each in table.backends)
        routes = dict.fromkeys([route.name, *route.weights, *services, *aliases, DEFAULT_MODEL], route)
    elif address.named:
        routes = {address.named: admit(table, grant, address, address.named)}
    else:
        routes = {route.name: route for route in callable_routes(table, grant)}
    if not address.named:
        return listed_models([described(name, route) for name, route in routes.items()])
    if address.named not in routes:
        raise no_model(address.named)
    return described(address.named, routes[address.named])
