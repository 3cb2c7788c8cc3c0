"""The geometry of the pages' charts, in percent, for templates to draw as SVG."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, timedelta
from statistics import fmean
from typing import NamedTuple

from slipway.arenas.arena import Standing
from slipway.evaluation.stress import Stress
from slipway.reports.report import Stage
from slipway.serving.canary import Canary
from slipway.serving.requests import TrafficPoint

_THINNEST = 0.6


class Span(NamedTuple):
    start: float
    length: float


class LatencyPlot(NamedTuple):
    points: list[tuple[float, float, float]]
    """x, y from the top, and seconds."""
    limit_y: float
    measured_y: float


class SidesPlot(NamedTuple):
    lines: dict[str, list[tuple[float, float]]]
    """By side: x, and y from the top."""
    top: float
    """The highest value."""


class ValuePoint(NamedTuple):
    name: str
    x: float
    y: float
    low: float
    high: float
    is_best_value: bool


class ValuePlot(NamedTuple):
    points: list[ValuePoint]
    lowest: float
    highest: float
    dearest: float
    """The ends of its axes."""


def timeline(stages: Sequence[Stage]) -> list[tuple[Stage, Span]]:
    starts = [stage.started_at.timestamp() if stage.started_at else 0 for stage in stages]
    first = min(starts, default=0)
    whole = max((start - first + stage.seconds for start, stage in zip(starts, stages, strict=True)), default=0) or 1
    room = 100 - _THINNEST
    return [
        (stage, Span(room * (start - first) / whole, _THINNEST + room * stage.seconds / whole))
        for start, stage in zip(starts, stages, strict=True)
    ]


def latency_plot(stress: Stress) -> LatencyPlot:
    top = 1.18 * max(stress.limit_s, *stress.latencies_s)

    def y(seconds: float) -> float:
        return 96 - 96 * seconds / top

    count = len(stress.latencies_s)
    points = [(100 * (place + 0.5) / count, y(seconds), seconds) for place, seconds in enumerate(stress.latencies_s)]
    return LatencyPlot(points, y(stress.limit_s), y(stress.percentiles[str(stress.percentile)]))


def error_bars(errors: Mapping[str, float]) -> list[tuple[int, float, Span, float]]:
    """For each of the model's layers: its number, the mean error of its weights, its place, and its height."""
    by_layer = defaultdict(list)
    for name, error in errors.items():
        if number := re.search(r"\.(\d+)\.", name):
            by_layer[int(number[1])].append(error)
    means = {layer: fmean(each) for layer, each in sorted(by_layer.items())}
    step, top = 100 / max(len(means), 1), max(means.values(), default=0) or 1
    return [
        (layer, mean, Span(step * place, step * 0.8), 100 * mean / top)
        for place, (layer, mean) in enumerate(means.items())
    ]


def canary_plot(canary: Canary, measure: str) -> SidesPlot:
    """`measure` names what each side has in each stretch of time."""
    first = canary.points[0].at
    whole_s = (canary.points[-1].at - first).total_seconds() or 1
    values = {
        side: [
            ((point.at - first).total_seconds(), value)
            for point in canary.points
            if (value := getattr(getattr(point, side), measure)) is not None
        ]
        for side in ("incumbent", "candidate")
    }
    return _over_time(values, whole_s)


def traffic_plot(traffic: Sequence[TrafficPoint], measure: str, span: timedelta) -> SidesPlot:
    """A line for each version, up to now."""
    first = datetime.now(UTC) - span
    values: dict[str, list[tuple[float, float]]] = {point.submission_id: [] for point in traffic}
    for point in traffic:
        if (value := getattr(point, measure)) is not None:
            values[point.submission_id].append((max(0, (point.at - first).total_seconds()), value))
    return _over_time(values, span.total_seconds())


def _over_time(values: Mapping[str, Sequence[tuple[float, float]]], whole_s: float) -> SidesPlot:
    top = max((value for line in values.values() for _, value in line), default=0)
    lines = {
        side: [(2 + 96 * seconds / whole_s, 96 - 80 * value / (top or 1)) for seconds, value in line]
        for side, line in values.items()
    }
    return SidesPlot(lines, top)


def value_plot(leaderboard: Sequence[Standing]) -> ValuePlot:
    """Of the members that have both a rating and a cost."""
    shown = {
        each.submission_id: (each, cost) for each in leaderboard if each.battles and (cost := each.gpu_seconds_per_1000)
    }
    lowest = min((each.low for each, _ in shown.values()), default=0)
    highest = max((each.high for each, _ in shown.values()), default=0)
    dearest = 1.15 * max((cost for _, cost in shown.values()), default=0)

    def y(rating: float) -> float:
        return 95 - 92 * (rating - lowest) / (highest - lowest or 1)

    points = [
        ValuePoint(name, 100 * cost / dearest, y(each.rating), y(each.low), y(each.high), each.is_best_value)
        for name, (each, cost) in shown.items()
    ]
    return ValuePlot(points, lowest, highest, dearest)
