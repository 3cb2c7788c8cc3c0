"""Confidence intervals, at 95%."""

import math
import statistics

_Z = statistics.NormalDist().inv_cdf(0.975)


def wilson_interval(rate: float, count: int) -> tuple[float, float]:
    weight = _Z**2 / count
    centre, spread = rate + weight / 2, math.sqrt(weight * rate * (1 - rate) + weight**2 / 4)
    return max(0, (centre - spread) / (1 + weight)), min(1, (centre + spread) / (1 + weight))
