"""A service: how many replicas it should have, and its address and health as they were last seen."""

from datetime import datetime
from typing import Self

from slipway.core.dags import Conf
from slipway.core.findings import Finding
from slipway.core.frozen import Frozen
from slipway.settings import Settings
from slipway.submission.generation import Integer
from slipway.submission.model import SubmissionId

SCALES_ON_CPU = Finding(
    code="scales_on_cpu",
    field="max_replicas",
    message="KServe will scale on CPU use, which says little about a GPU's load. "
    "To scale on open requests, the platform needs KEDA and SLIPWAY_PROMETHEUS_URL.",
)


class Replicas(Frozen):
    min: int = 1
    max: int = 1

    def __str__(self) -> str:
        return str(self.min) if self.min == self.max else f"{self.min} to {self.max}"

    def overridden(self, least: int | None, most: int | None) -> Self:
        """A bound that is given wins over one that is not."""
        least = min(self.min, most or self.min) if least is None else least
        return type(self)(min=least, max=max(least, most or self.max))


class ReportedReplicas(Replicas):
    """The bounds that are asked for, beside what was last seen."""

    ready: int | None = None
    """None unless it is deployed and has been seen."""

    def __str__(self) -> str:
        asked = super().__str__()
        if self.ready is None:
            return f"{asked} asked for"
        return (
            f"{self.ready} of {asked} ready"
            if self.ready <= self.min == self.max
            else f"{self.ready} ready, {asked} asked for"
        )


def scaling_warnings(replicas: Replicas, settings: Settings) -> tuple[Finding, ...]:
    on_requests = settings.on_knative or settings.prometheus_url
    return (SCALES_ON_CPU,) if replicas.max > max(1, replicas.min) and not on_requests else ()


def default_replicas(settings: Settings) -> Replicas:
    return Replicas().overridden(settings.min_replicas, settings.max_replicas)


class ScaleRequest(Conf):
    problem = "The conf does not say how to scale which submission."
    remedy = 'Give {"submission_id": "…", "min_replicas": 2}, with "max_replicas" to let it scale further.'

    submission_id: SubmissionId
    min_replicas: Integer
    max_replicas: Integer | None = None

    @property
    def replicas(self) -> Replicas:
        return Replicas(
            min=self.min_replicas, max=max(1, self.min_replicas) if self.max_replicas is None else self.max_replicas
        )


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
    waking: bool = False
    """It is asleep, and its pod is on its way."""


class Member(Frozen):
    submission_id: str
    submitted_by: str | None
    owner: str | None
    deployed: bool
    has_adapter: bool
    keeps_awake: bool = False
    """It never sleeps, or was called too recently for the service to."""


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
        if self.health.asleep:
            return "waking" if self.health.waking else "asleep"
        return "ready" if self.health.ready else "not ready"


class QueueLimits(Frozen):
    """When a predictor answers 429."""

    wait_s: float = 30
    """The longest that a request may be expected to wait for others."""
    places: int = 1024
    """The most that may wait, however short the wait."""
    always_admitted: int = 2
    """How many requests a caller may have open, however long the wait. So the gate is never refused."""
