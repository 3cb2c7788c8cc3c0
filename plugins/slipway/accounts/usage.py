"""GPU time, of a pod, a submission and a developer. And tokens, by key."""

from collections.abc import Iterable
from datetime import date, datetime
from enum import StrEnum
from typing import NamedTuple

from slipway.core.frozen import Frozen
from slipway.core.spreadsheets import csv_table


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
