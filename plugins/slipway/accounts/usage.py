"""GPU time and tokens, and who pays for a shared service's pods. It does no I/O.

Each replica is paid for, in equal parts, by the members that need it at the time. So nobody pays for a replica that
they did not ask for, or for a service that only their neighbours keep awake.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, date, datetime, time, timedelta
from enum import StrEnum
from itertools import pairwise
from typing import NamedTuple

from slipway.core.frozen import Frozen
from slipway.core.spreadsheets import csv_table

DRAIN_TIME = timedelta(minutes=10)
"""For this long, whoever gave a replica up pays until its pod has gone."""


class Span(NamedTuple):
    start: datetime
    end: datetime


class Stay(NamedTuple):
    """A member's time on the service, with the replicas that it asked for."""

    submission_id: str
    developer: str | None
    min_replicas: int
    max_replicas: int
    span: Span


class Charge(NamedTuple):
    submission_id: str
    developer: str | None
    role: str
    span: Span
    gpus: int
    share: float


def divide(
    pods: Sequence[tuple[Span, int]], stays: Sequence[Stay], in_use: Mapping[str, Sequence[Span]]
) -> Iterator[Charge]:
    """`pods` have their GPUs. `in_use` has, in order, when each member's own requests kept the service awake."""
    spans = [*(span for span, _ in pods), *(each.span for each in stays)]
    spans += [span for own in in_use.values() for span in own]
    waiting, running = sorted(pods, reverse=True), list[tuple[Span, int]]()
    for start, end in pairwise(sorted({moment for span in spans for moment in span})):
        while waiting and waiting[-1][0].start <= start:
            running.append(waiting.pop())
        running = [pod for pod in running if pod[0].end > start]
        for replica, (_, gpus) in enumerate(running, start=1):
            for stay in (payers := _payers(replica, start, stays, in_use)):
                yield Charge(stay.submission_id, stay.developer, "predictor", Span(start, end), gpus, 1 / len(payers))


def joined(spans: Sequence[Span]) -> list[Span]:
    """In order, with those that overlap made one."""
    whole: list[Span] = []
    for span in sorted(spans):
        if whole and span.start <= whole[-1].end:
            whole[-1] = Span(whole[-1].start, max(span.end, whole[-1].end))
        else:
            whole.append(span)
    return whole


def seconds_by_day(span: Span) -> Iterator[tuple[date, float]]:
    """In UTC."""
    start = span.start.astimezone(UTC)
    while start < span.end:
        end = min(span.end, datetime.combine(start.date() + timedelta(days=1), time.min, UTC))
        yield start.date(), (end - start).total_seconds()
        start = end


def _payers(replica: int, at: datetime, stays: Sequence[Stay], in_use: Mapping[str, Sequence[Span]]) -> list[Stay]:
    def is_in_use(stay: Stay) -> bool:
        spans = in_use.get(stay.submission_id, ())
        begun = bisect_right(spans, at, key=lambda span: span.start)
        return begun > 0 and at < spans[begun - 1].end

    allowing = [each for each in stays if each.max_replicas >= replica]
    present = [each for each in allowing if each.span.start <= at < each.span.end]
    if needing := [each for each in present if each.min_replicas >= replica or is_in_use(each)]:
        return needing
    # Nobody needs it now, so it is draining, or has yet to be put to sleep.
    gave_up = [each for each in allowing if each.min_replicas >= replica and at - DRAIN_TIME < each.span.end <= at]
    if gave_up:
        return [max(gave_up, key=lambda each: each.span.end)]
    if present:
        return present
    if replica > 1:
        return _payers(replica - 1, at, stays, in_use)
    return sorted(stays, key=lambda each: abs(each.span.start - at))[:1]  # A node's clock may be behind ours.


class PodLifetime(NamedTuple):
    uid: str
    submission_id: str
    role: str
    gpus: int
    started_at: datetime
    ended_at: datetime | None


class GpuSeconds(Frozen):
    quantize: float = 0
    serve: float = 0


class Period(StrEnum):
    DAY = "day"
    WEEK = "week"
    MONTH = "month"


class Usage(Frozen):
    developer_uid: str | None
    period: date
    """Its first day, in UTC."""
    submissions: int
    gpu_seconds: GpuSeconds


class TokenUsage(Frozen):
    key: str | None
    """Its name. None for calls to an open endpoint that had no key."""
    model: str
    requests: int
    input_tokens: int
    output_tokens: int
    owner: str | None
    period: date


def as_csv(rows: Iterable[Usage]) -> str:
    return csv_table(
        ["developer_uid", "period", "submissions", "quantize_gpu_seconds", "serve_gpu_seconds"],
        (
            [row.developer_uid, row.period, row.submissions, row.gpu_seconds.quantize, row.gpu_seconds.serve]
            for row in rows
        ),
    )


def tokens_as_csv(rows: Iterable[TokenUsage]) -> str:
    return csv_table(list(TokenUsage.model_fields), ([value for _, value in row] for row in rows))
