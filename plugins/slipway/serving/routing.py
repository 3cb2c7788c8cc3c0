"""All that the gateway knows: who may call what, and where that leads."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any, NamedTuple

from slipway.serving.gateway_config import GatewayConfig
from slipway.serving.kept_text import TextRule
from slipway.serving.sleep import Tenancy
from slipway.settings import Settings


class RunningCanary(NamedTuple):
    id: int
    candidate: str
    incumbent: str
    deadline: datetime


class Route(NamedTuple):
    """A name that can be called: an endpoint, or one submission."""

    name: str
    owner: str | None
    since: datetime
    weights: Mapping[str, int]
    """By submission."""
    is_open: bool = False
    canary: RunningCanary | None = None
    text: TextRule | None = None
    is_endpoint: bool = False

    def at(self, moment: datetime) -> "Route":
        """A canary ends at its deadline, even if Airflow and the ledger are down."""
        if self.canary and moment > self.canary.deadline:
            return self._replace(weights={self.canary.incumbent: 100}, canary=None)
        return self


class Grant(NamedTuple):
    """A key."""

    id: int
    owners: frozenset[str]
    """Its owner, and the teams that its owner is in now."""
    models: tuple[str, ...] | None
    created_at: datetime
    expires_at: datetime | None
    requests_per_minute: int | None
    tokens_per_minute: int | None

    manages_all: bool = False
    is_from_pages: bool = False

    def opens(self, route: Route) -> bool:
        """An admin's key opens others' models by name, but not one that took such a name after the key was made."""
        is_own = route.owner in self.owners
        if self.models is None:
            return is_own
        is_allowed = is_own or self.is_from_pages or (self.manages_all and route.since <= self.created_at)
        return is_allowed and route.name in self.models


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
    config: GatewayConfig
    grants: Mapping[str, Grant]
    """By the key's digest."""
    page_grants: Mapping[int, Grant]
    """By id. Each opens only what a `PageToken` names."""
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
        return cls("", GatewayConfig.of(Settings.model_construct()), {}, {}, {}, {}, {}, {}, {}, {})
