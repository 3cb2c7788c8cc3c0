"""The record of requests: who called what, and how it went. It holds no text of a prompt or a reply."""

import re
from datetime import datetime, timedelta
from typing import Annotated, Literal, NamedTuple

from pydantic import AwareDatetime, BeforeValidator, Field

from slipway.core.frozen import Frozen
from slipway.core.text import parse_duration
from slipway.submission.model import EndpointName

RECORD_TIME = timedelta(days=7)
_PREFIX = re.compile(r"[a-z]+[-_]")  # Of OpenAI's ids: chatcmpl-, cmpl- and resp_.


def bare_answer_id(given: str) -> str:
    return _PREFIX.sub("", given, count=1)


def _read_duration(given: object) -> object:
    return parse_duration(given) if isinstance(given, str) and given else given or None


Since = Annotated[timedelta | None, BeforeValidator(_read_duration)]


class RecordedRequest(Frozen):
    id: str
    """Its `x-request-id`."""
    at: datetime
    key: str | None
    """The key's name."""
    endpoint: str | None
    submission_id: str | None
    """None if it reached none, and for a battle."""
    status: int
    """499 if the caller left, and 502 if a stream broke off."""
    first_byte_s: float | None
    seconds: float
    input_tokens: int
    output_tokens: int
    rating: Literal["up", "down"] | None
    comment: str | None
    has_text: bool


class RequestFilters(Frozen):
    endpoint: Annotated[EndpointName | None, BeforeValidator(lambda given: given or None)] = None
    since: Since = Field(None, description="Such as 1h.")
    failed: bool = Field(False, description="Only those with a status of 400 or more.")
    disliked: bool = Field(False, description="Only those with a thumb down.")
    before: AwareDatetime | None = Field(None, description="The `at` of the last on the page before.")
    limit: int = Field(100, ge=1, le=1000)


class TrafficPoint(NamedTuple):
    """One version of an endpoint, in one stretch of time."""

    submission_id: str
    at: datetime
    per_minute: float
    failed_share: float
    first_byte_s: float | None
