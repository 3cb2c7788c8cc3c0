"""Decides which services go to sleep and which wake. It does no I/O."""

from collections.abc import Sequence
from typing import NamedTuple

from slipway.serving.gateway_config import GatewayConfig
from slipway.serving.quotas import Excess, Reservation, excess

IN_USE_S = 1
"""A service that was used this recently gives way to no other."""


_NOBODY = "\0"
"""In place of a developer, for GPUs that count only in the platform's quota."""


class Tenancy(NamedTuple):
    may_sleep: bool | None
    """None while no submission is attached."""
    reservations: tuple[Reservation, ...]


class ServiceState(NamedTuple):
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
    busy: frozenset[str] = frozenset()
    """Its submissions that have a request open, or have just had one."""

    @property
    def held(self) -> list[Reservation]:
        """While it is awake. A developer is not charged for a service that only the neighbours keep awake."""
        reservations = self.tenancy.reservations
        if self.has_one_developer:
            return list(reservations)
        needed = [each for each in reservations if not each.may_sleep or each.submission_id in self.busy]
        return [*needed, max(reservations, key=lambda each: each.gpus)._replace(developer=_NOBODY)]

    @property
    def has_one_developer(self) -> bool:
        return len({each.developer for each in self.tenancy.reservations}) == 1

    @property
    def can_give_way(self) -> bool:
        is_free = not (self.is_stopped or self.is_wanted) and self.idle_s >= IN_USE_S
        return is_free and bool(self.tenancy.may_sleep)


class Moves(NamedTuple):
    sleep: list[str]
    wake: list[str]


def next_moves(services: Sequence[ServiceState], settings: GatewayConfig, *, room_is_coming: bool) -> Moves:
    """`room_is_coming` while a pod is leaving, or has only just left."""
    longest_idle = sorted((each for each in services if each.can_give_way), key=lambda each: -each.idle_s)
    sleep, wake = [each for each in longest_idle if each.idle_s >= settings.idle_s], list[ServiceState]()

    def awake() -> list[ServiceState]:
        return [each for each in services if (not each.is_stopped or each in wake) and each not in sleep]

    # A run may have been given GPUs that a sleeper holds.
    for each in longest_idle:
        if each not in sleep and _exceeded(each, awake(), settings):
            sleep.append(each)
    # It may have had a request since, but the quota holds all the same. Its pods finish the requests that they have.
    for each in sorted(awake(), key=lambda each: -each.idle_s):
        over = _excess(each, awake(), settings)
        if each.tenancy.may_sleep and (over.overall or (over.developers and each.has_one_developer)):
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
    waking: ServiceState, awake: Sequence[ServiceState], candidates: Sequence[ServiceState], settings: GatewayConfig
) -> list[ServiceState]:
    """Enough for it to be within the quotas. None at all if that cannot be."""
    chosen, excess = list[ServiceState](), _exceeded(waking, awake, settings)
    for each in candidates:
        left = _exceeded(waking, [other for other in awake if other not in (each, *chosen)], settings)
        if left < excess:
            chosen, excess = [*chosen, each], left
    return [] if excess else chosen


def _excess(service: ServiceState, awake: Sequence[ServiceState], settings: GatewayConfig) -> Excess:
    developers = {each.developer for each in service.held} - {_NOBODY}
    return excess((each for other in awake for each in other.held), developers, settings)


def _exceeded(service: ServiceState, awake: Sequence[ServiceState], settings: GatewayConfig) -> int:
    """By how many GPUs, over the quotas that hold it."""
    return sum(_excess(service, awake, settings))
