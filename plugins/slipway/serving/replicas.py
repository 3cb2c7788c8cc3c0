"""How many replicas a service has."""

from typing import Self

from slipway.core.confs import Conf
from slipway.core.frozen import Frozen
from slipway.settings import Settings
from slipway.submission.generation import Integer
from slipway.submission.model import SubmissionId


class Replicas(Frozen):
    min: int = 1
    max: int = 1

    def __str__(self) -> str:
        return str(self.min) if self.min == self.max else f"{self.min} to {self.max}"

    def overridden(self, least: int | None, most: int | None) -> Self:
        """A bound that is given wins over one that is not."""
        least = least or min(self.min, most or self.min)
        return type(self)(min=least, max=max(least, most or self.max))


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
            min=self.min_replicas, max=self.min_replicas if self.max_replicas is None else self.max_replicas
        )
