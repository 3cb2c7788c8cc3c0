"""How many replicas a service has."""

from typing import Self

from slipway.core.frozen import Frozen
from slipway.settings import Settings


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
