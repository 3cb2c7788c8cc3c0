"""Percentiles, and the rule for stopping the stress check early."""

import math
from collections.abc import Sequence

import numpy as np

from slipway.settings import GateSettings

PERCENTILES = (5, 10, 20, 30, 40, 50, 60, 70, 80, 90, 95, 99)
# Stopping early is wrong at most once in a hundred, which leaves the rest of a 5% error rate to the cap.
_ENOUGH = math.log(99)


def percentile(latencies: Sequence[float], rank: int) -> float:
    return float(np.percentile(latencies, rank, method="linear"))


def is_decided(latencies: Sequence[float], limit_s: float, settings: GateSettings) -> bool:
    """Wald's sequential test, between a service that is clearly fast enough and one that is clearly not.

    The 70th percentile allows 30% of requests over the limit; the two services have 10% and 50%.
    """
    if len(latencies) < settings.stress_min_requests:
        return False
    allowed = 1 - settings.stress_percentile / 100
    good, bad = allowed / 3, allowed * 5 / 3
    slow = sum(latency > limit_s for latency in latencies)
    against = slow * math.log(bad / good) + (len(latencies) - slow) * math.log((1 - bad) / (1 - good))
    # The percentile in the report must never contradict the verdict.
    return against >= _ENOUGH if percentile(latencies, settings.stress_percentile) > limit_s else against <= -_ENOUGH
