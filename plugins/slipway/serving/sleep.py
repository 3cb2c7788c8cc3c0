"""Decides which services go to sleep and which wake. It does no I/O."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from slipway.settings import Settings

IN_USE_S = 1
"""A service that was used this recently gives way to no other."""


class Tenancy(NamedTuple):
    may_sleep: bool | None
    """None while no submission is attached."""
    gpus: Mapping[str | None, int]
    """What it counts for in each developer's quota while it is awake."""


class Standing(NamedTuple):
    name: str
    tenancy: Tenancy
    is_stopped: bool
    has_pods: bool
    """On a node, even if they are leaving."""
    lacks_room: bool
    """It is awake, and the cluster has no place for its pod."""
    idle_s: float
    is_wanted: bool
    """Requests are waiting for it."""

    @property
    def can_give_way(self) -> bool:
        is_free = not (self.is_stopped or self.is_wanted) and self.idle_s >= IN_USE_S
        return is_free and bool(self.tenancy.may_sleep)


class Moves(NamedTuple):
    sleep: list[str]
    wake: list[str]


def next_moves(services: Sequence[Standing], settings: Settings, *, room_is_coming: bool) -> Moves:
    """`room_is_coming` while a pod is leaving, or has only just left."""
    longest_idle = sorted((each for each in services if each.can_give_way), key=lambda each: -each.idle_s)
    sleep, wake = [each for each in longest_idle if each.idle_s >= settings.idle_s], list[Standing]()

    def awake() -> list[Standing]:
        return [each for each in services if (not each.is_stopped or each in wake) and each not in sleep]

    # A run may have been given GPUs that a sleeper holds.
    for each in longest_idle:
        if each not in sleep and _exceeded(each, awake(), settings):
            sleep.append(each)
    for each in services:
        if each.is_stopped and (each.is_wanted or each.tenancy.may_sleep is False):
            holding = [other for other in services if other.has_pods or other in (each, *awake())]
            if _exceeded(each, holding, settings):
                sleep += _giving_way(
                    each, [*awake(), each], [other for other in longest_idle if other not in sleep], settings
                )
            else:
                wake.append(each)
    # One at a time, since only the scheduler knows whether that is enough.
    if not (sleep or room_is_coming) and any(each.lacks_room and each.is_wanted for each in services):
        sleep += [each for each in longest_idle if each.has_pods][:1]
    return Moves([each.name for each in sleep], [each.name for each in wake])


def _giving_way(
    waking: Standing, awake: Sequence[Standing], candidates: Sequence[Standing], settings: Settings
) -> list[Standing]:
    """Enough for it to be within the quotas. None at all if that cannot be."""
    chosen, excess = list[Standing](), _exceeded(waking, awake, settings)
    for each in candidates:
        left = _exceeded(waking, [other for other in awake if other not in (each, *chosen)], settings)
        if left < excess:
            chosen, excess = [*chosen, each], left
    return [] if excess else chosen


def _exceeded(service: Standing, awake: Sequence[Standing], settings: Settings) -> int:
    """By how many GPUs, over the quotas that hold it. No one developer's holds a service of several."""
    excess = 0
    if settings.max_gpus is not None:
        excess += max(0, sum(max(each.tenancy.gpus.values()) for each in awake) - settings.max_gpus)
    if settings.max_gpus_per_developer is not None and len(service.tenancy.gpus) == 1:
        [developer] = service.tenancy.gpus
        excess += max(0, sum(each.tenancy.gpus.get(developer, 0) for each in awake) - settings.max_gpus_per_developer)
    return excess
