"""Simulated traffic for a canary."""

import random
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from slipway.serving.canary import CanaryState
from slipway.serving.canary_counts import Counts, Observation, bucket_of
from slipway.serving.canary_evidence import Judge
from slipway.settings import Settings

_START, _SETTINGS = datetime(2030, 1, 1, tzinfo=UTC), Settings()


class Model(NamedTuple):
    failed: float = 0.002
    empty: float = 0.01
    cut_off: float = 0.05
    median_s: float = 0.3

    def answer(self, counts, rng, strain=1):
        counts.requests += 1
        if rng.random() < self.failed * strain:
            counts.failed += 1
        else:
            counts.empty += rng.random() < self.empty
            counts.cut_off += rng.random() < self.cut_off
            counts.latencies[bucket_of(self.median_s * strain * rng.lognormvariate(0, 0.5))] += 1


def simulate(candidate, seed, per_s=10, strains=(1,)):
    """How a canary with the default steps ends, and how many of its requests had failed by then.

    It is looked at every second, and acted on 3 s later. `strains` slow both sides down and fail them, 20 s each.
    """
    rng, judge, failed, steps = random.Random(seed), Judge(), 0, list(_SETTINGS.canary_steps)
    second, in_step, step_began, shown_at = 0, [0, 0], 0, None
    while True:
        second += 1
        sides = Counts(), Counts()
        for _ in range(per_s):
            is_candidate = rng.random() < steps[0] / 100
            (Model(), candidate)[is_candidate].answer(sides[is_candidate], rng, strains[second // 20 % len(strains)])
            in_step[is_candidate] += 1
        failed += sides[True].failed
        judge.add(Observation(_START + timedelta(seconds=second), side, sides[side]) for side in (False, True))
        shown_at = shown_at or (judge.evidence and second)
        if shown_at and second >= shown_at + 3:
            return CanaryState.WORSE, failed
        has_enough = min(in_step) >= _SETTINGS.canary_step_requests and second >= step_began + _SETTINGS.canary_step_s
        if has_enough and not shown_at:
            in_step, step_began, steps = [0, 0], second, steps[1:]
            if not steps:
                return CanaryState.PROMOTED, failed
