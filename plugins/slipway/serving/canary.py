"""A canary: a candidate's share of an endpoint rises in steps, for as long as it is not shown to be worse."""

import statistics
from collections import Counter
from collections.abc import Sequence
from datetime import datetime, timedelta
from enum import StrEnum
from itertools import groupby
from typing import Self

from slipway.core.frozen import Frozen
from slipway.core.text import format_duration
from slipway.serving.canary_evidence import Observation, evidence_of_harm, harm_is_ruled_out
from slipway.settings import Settings

_POINTS = 40
_COUNTED = ("requests", "empty", "cut_off", "rated", "disliked")


class CanaryState(StrEnum):
    RUNNING = "running"
    PROMOTED = "promoted"
    WORSE = "worse"
    INCONCLUSIVE = "inconclusive"
    CANCELLED = "cancelled"


class Side(Frozen):
    """`failed` and the counts after it are of conversations, each counted once in each step."""

    requests: int
    conversations: int
    failed: int
    """Those that hung or were given up are among them."""
    empty: int
    cut_off: int
    rated: int = 0
    disliked: int = 0
    median_s: float | None
    """To the first byte, of each conversation's slowest answer."""

    @classmethod
    def of(cls, observations: Sequence[Observation], *, is_candidate: bool) -> Self:
        own = [each for each in observations if each.is_candidate == is_candidate]
        counts = {name: sum(getattr(each, name) for each in own) for name in _COUNTED}
        times = [seconds for each in own if (seconds := max(each.first_byte_s, each.whole_s))]
        return cls(
            **counts,
            conversations=sum(each.answered or each.is_lost for each in own),
            failed=sum(each.is_lost for each in own),
            median_s=round(statistics.median(times), 4) if times else None,
        )

    @property
    def bad_share(self) -> float | None:
        return min(1, (self.failed + self.empty + self.cut_off) / self.conversations) if self.conversations else None


class Sides(Frozen):
    at: datetime
    candidate: Side
    incumbent: Side

    @classmethod
    def of(cls, observations: Sequence[Observation], at: datetime) -> Self:
        candidate, incumbent = (Side.of(observations, is_candidate=which) for which in (True, False))
        return cls(at=at, candidate=candidate, incumbent=incumbent)


class Traffic(Frozen):
    totals: Sides
    points: tuple[Sides, ...]
    """In up to 40 equal stretches of time."""

    @classmethod
    def of(cls, observations: Sequence[Observation], at: datetime) -> Self:
        return cls(totals=Sides.of(observations, at), points=_over_time(sorted(observations, key=lambda each: each.at)))


class Canary(Traffic):
    candidate: str
    incumbent: str
    state: CanaryState
    weight: int
    """The candidate's percentage in its latest step."""
    started_at: datetime
    deadline: datetime
    reason: str | None
    """Why it ended as it did."""
    progress: str | None = None
    """While it runs: its step, and what that step still needs."""


class CanaryStep(Frozen):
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
) -> CanaryStep | None:
    """None if it should wait. `since` is when it got its `weight`."""
    if evidence := evidence_of_harm(observations):
        return CanaryStep(state=CanaryState.WORSE, reason=f"{evidence}.")
    fewest, needed = _fewest_answered(observations, weight), settings.canary_step_requests
    if now > deadline:  # The gateway has sent all traffic back by now.
        reason = f"At its deadline, the step at {weight}% had {fewest:,} conversations on one side"
        lacking = f"each side needs {needed:,}" if fewest < needed else "that was too few, or too late, to promote it"
        return CanaryStep(state=CanaryState.INCONCLUSIVE, reason=f"{reason}, and {lacking}.")
    if fewest < needed or now < since + timedelta(seconds=settings.canary_step_s):
        return None
    if higher := min((step for step in settings.canary_steps if step > weight), default=None):
        return CanaryStep(state=CanaryState.RUNNING, weight=higher)
    if harm_is_ruled_out(observations):
        return CanaryStep(state=CanaryState.PROMOTED, reason="It passed every step without being shown to be worse.")
    return None


def describe_progress(
    observations: Sequence[Observation], weight: int, since: datetime, now: datetime, settings: Settings
) -> str:
    steps = sorted({*settings.canary_steps, weight})
    conversations = settings.canary_step_requests - _fewest_answered(observations, weight)
    seconds = settings.canary_step_s - (now - since).total_seconds()
    needs = [f"{conversations:,} more conversations on its quieter side"] * (conversations > 0)
    needs += [f"another {format_duration(seconds)}"] * (seconds > 0)
    lacking = " and ".join(needs) or "enough conversations to rule out that it is worse"
    return f"It gets {weight}% of the traffic, in step {steps.index(weight) + 1} of {len(steps)}. It needs {lacking}."


def _fewest_answered(observations: Sequence[Observation], weight: int) -> int:
    answered = Counter(each.is_candidate for each in observations if each.weight == weight and each.answered)
    return min(answered[True], answered[False])


def _over_time(observations: Sequence[Observation]) -> tuple[Sides, ...]:
    if not observations:
        return ()
    first = observations[0].at
    length = max((observations[-1].at - first) / (_POINTS - 1), timedelta(seconds=1))
    stretches = groupby(observations, key=lambda each: (each.at - first) // length)
    return tuple(Sides.of(list(stretch), first + number * length) for number, stretch in stretches)
