"""A service's address and health, as they were last seen."""

from datetime import datetime

from slipway.core.frozen import Frozen


class Service(Frozen):
    name: str
    url: str
    """At the gateway. It leads to this submission alone."""
    shared: bool = False
    wake_s: float | None = None
    """How long its last wake took."""


class Health(Frozen):
    """Of a deployed submission's service, as last seen."""

    ready: bool
    reason: str | None
    """Why it is not ready."""
    at: datetime
    asleep: bool = False
    """It has no ready pod, and a request would get it one. That counts as ready."""


class Member(Frozen):
    submission_id: str
    submitted_by: str | None
    deployed: bool
    has_adapter: bool


class RunningService(Frozen):
    """A line of the fleet. The times are of its present members, since each was deployed."""

    name: str
    shared: bool
    repo: str
    members: tuple[Member, ...]
    room: int
    health: Health | None
    may_sleep: bool
    wake_s: float | None
    gpus_held: int
    gpu_seconds: float
    saved_by_sharing_s: float
    saved_by_sleeping_s: float

    @property
    def state(self) -> str:
        if self.health is None:
            return "starting"
        return "asleep" if self.health.asleep else "ready" if self.health.ready else "not ready"
