"""A canary: a candidate's share of an endpoint rises in steps, for as long as it is not shown to be worse."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from enum import StrEnum
from itertools import groupby
from typing import Self

from slipway.core.frozen import Frozen
from slipway.serving.canary_counts import Counts, Observation
from slipway.serving.canary_evidence import Judge
from slipway.settings import Settings

_POINTS = 40


class CanaryState(StrEnum):
    RUNNING = "running"
    PROMOTED = "promoted"
    WORSE = "worse"
    INCONCLUSIVE = "inconclusive"
    CANCELLED = "cancelled"


class Side(Frozen):
    requests: int
    failed: int
    empty: int
    cut_off: int
    rated: int = 0
    disliked: int = 0
    median_s: float | None
    """To the first byte, to within a fifth."""

    @classmethod
    def of(cls, observations: Sequence[Observation], *, is_candidate: bool) -> Self:
        total = Counts()
        for each in observations:
            if each.is_candidate == is_candidate:
                total += each.counts
        return cls(**vars(total), median_s=total.latency_s(0.5))

    @property
    def bad_share(self) -> float | None:
        return (self.failed + self.empty + self.cut_off) / self.requests if self.requests else None


class Sides(Frozen):
    at: datetime
    candidate: Side
    incumbent: Side

    @classmethod
    def of(cls, observations: Sequence[Observation], at: datetime) -> Self:
        candidate, incumbent = (Side.of(observations, is_candidate=which) for which in (True, False))
        return cls(at=at, candidate=candidate, incumbent=incumbent)


class Canary(Frozen):
    candidate: str
    incumbent: str
    state: CanaryState
    weight: int
    """The candidate's percentage in its latest step."""
    started_at: datetime
    deadline: datetime
    reason: str | None
    """Why it ended as it did."""
    totals: Sides
    points: tuple[Sides, ...]
    """Its traffic in up to 40 equal stretches of time."""


class Step(Frozen):
    """What a canary does next."""

    state: CanaryState
    weight: int | None = None
    reason: str | None = None


def next_step(
    observations: Sequence[Observation],
    weight: int,
    since: datetime,
    deadline: datetime,
    now: datetime,
    settings: Settings,
) -> Step | None:
    """None if it should wait. `since` is when it got its `weight`."""
    (judge := Judge()).add(observations)
    if evidence := judge.evidence:
        return Step(state=CanaryState.WORSE, reason=f"{evidence} of the incumbent's.")
    sides = Sides.of([each for each in observations if each.at >= since], now)
    fewest = min(sides.candidate.requests, sides.incumbent.requests)
    if fewest >= settings.canary_step_requests and now >= since + timedelta(seconds=settings.canary_step_s):
        if higher := min((step for step in settings.canary_steps if step > weight), default=None):
            return Step(state=CanaryState.RUNNING, weight=higher)
        return Step(state=CanaryState.PROMOTED, reason="It passed every step without being shown to be worse.")
    if now > deadline:
        needed = f"each side needs {settings.canary_step_requests:,} requests in {settings.canary_step_s:g} s or more"
        reason = f"At its deadline, the step at {weight}% had {fewest:,} requests on one side, and {needed}."
        return Step(state=CanaryState.INCONCLUSIVE, reason=reason)
    return None


def over_time(observations: Sequence[Observation]) -> tuple[Sides, ...]:
    if not observations:
        return ()
    first = observations[0].at
    length = max((observations[-1].at - first) / (_POINTS - 1), timedelta(seconds=1))
    stretches = groupby(observations, key=lambda each: (each.at - first) // length)
    return tuple(Sides.of(list(stretch), first + number * length) for number, stretch in stretches)
