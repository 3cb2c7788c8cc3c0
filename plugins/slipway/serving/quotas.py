"""The rule of the GPU quotas. Runs ask it before they reserve GPUs, and the gateway before it wakes a service."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

BUSY_S = 10
"""A submission that may sleep counts in the quotas for this long after its last request."""


class Quotas(Protocol):
    @property
    def max_gpus(self) -> int | None: ...
    @property
    def max_gpus_per_developer(self) -> int | None: ...


class Reservation(NamedTuple):
    """The GPUs that one submission may scale its service to."""

    submission_id: str
    service: str
    developer: str | None
    """Those without one share a quota, or they would have none."""
    gpus: int
    may_sleep: bool


class Excess(NamedTuple):
    """By how many GPUs each quota is exceeded."""

    developers: int
    overall: int


def gpus_held(reservations: Iterable[Reservation]) -> int:
    """A shared service counts once, for the most that any of these asks of it."""
    most: dict[str, int] = {}
    for each in reservations:
        most[each.service] = max(each.gpus, most.get(each.service, 0))
    return sum(most.values())


def excess(held: Iterable[Reservation], developers: Iterable[str | None], quotas: Quotas) -> Excess:
    """A developer's quota counts only what that developer asked for, and nothing of a neighbour's."""
    held = list(held)

    def over(limit: int | None, counted: Iterable[Reservation]) -> int:
        return 0 if limit is None else max(0, gpus_held(counted) - limit)

    theirs = ([each for each in held if each.developer == developer] for developer in set(developers))
    return Excess(sum(over(quotas.max_gpus_per_developer, each) for each in theirs), over(quotas.max_gpus, held))
