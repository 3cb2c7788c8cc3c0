"""How many replicas a service has."""

from typing import Self

from slipway.core.confs import Conf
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
