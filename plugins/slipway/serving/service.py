"""A service's address and health, as they were last seen."""

from datetime import datetime

from slipway.core.frozen import Frozen


class Service(Frozen):
    name: str
    url: str
    """At the gateway. It leads to this submission alone."""


class Health(Frozen):
    """Of a deployed submission's service, as last seen."""

    ready: bool
    reason: str | None
    """Why it is not ready."""
    at: datetime
