"""GPU time: of one pod, of one submission, and of a developer in a period."""

import csv
import io
from collections.abc import Iterable
from datetime import date, datetime
from enum import StrEnum
from typing import NamedTuple

from slipway.core.frozen import Frozen

# A spreadsheet runs a cell that begins with one of these, in ASCII or at full width.
_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")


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


def as_csv(rows: Iterable[Usage]) -> str:
    writer = csv.writer(text := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(["developer_uid", "period", "submissions", "quantize_gpu_seconds", "serve_gpu_seconds"])
    for row in rows:
        developer = row.developer_uid or ""
        developer = f"'{developer}" if developer.lstrip().startswith(_FORMULA_STARTS) else developer
        writer.writerow([developer, str(row.period), row.submissions, row.gpu_seconds.quantize, row.gpu_seconds.serve])
    return text.getvalue()
