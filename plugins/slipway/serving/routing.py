"""All that the gateway knows: who may call what, and where that leads."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any, NamedTuple

from slipway.serving.sleep import Tenancy


class Route(NamedTuple):
    """A name that can be called: an endpoint, or one submission."""

    name: str
    owner: str | None
    since: datetime
    weights: Mapping[str, int]
    """By submission."""
    is_open: bool = False
    canary: int | None = None
    candidate: str | None = None


class Grant(NamedTuple):
    """A key."""

    id: int
    owner: str
    models: tuple[str, ...] | None
    created_at: datetime
    expires_at: datetime | None
    requests_per_minute: int | None
    tokens_per_minute: int | None

    def opens(self, route: Route) -> bool:
        """What it named when it was made was checked then. A name that someone else took since is not that."""
        is_own = route.owner == self.owner
        return (
            is_own if self.models is None else route.name in self.models and (is_own or route.since <= self.created_at)
        )


class Backend(NamedTuple):
    """Where a deployed submission is served."""

    submission_id: str
    service: str
    attempt: int
    url: str | None
    """The service's own address."""
    concurrency: int | None
    abilities: Mapping[str, Any] | None
    number: int


class ArenaRoute(NamedTuple):
    """An arena."""

    route: Route
    """It has no weights. Keys open it as they do any other."""
    members: dict[str, tuple[float, float]]
    """Of each that is battling, its rating and that rating's standard error."""


class RoutingTable(NamedTuple):
    secret: str
    grants: Mapping[str, Grant]
    """By the key's digest."""
    backends: Mapping[str, Backend]
    submissions: Mapping[str, Route]
    endpoints: Mapping[str, Route]
    hosts: Mapping[str, str]
    """Which endpoint's own address each is."""
    tenancies: Mapping[str, Tenancy]
    """By service."""
    arenas: Mapping[str, ArenaRoute]

    def may_sleep(self, service: str) -> bool:
        return service in self.tenancies and bool(self.tenancies[service].may_sleep)

    @classmethod
    def empty(cls) -> "RoutingTable":
        return cls("", {}, {}, {}, {}, {}, {}, {})
