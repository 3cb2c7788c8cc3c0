"""The keys with which apps call models."""

import hashlib
import secrets
from datetime import datetime, timedelta
from typing import Annotated

from pydantic import BeforeValidator, Field

from slipway.core.durations import parse_duration
from slipway.core.frozen import Frozen
from slipway.core.secrets import KEY_PREFIX
from slipway.core.text import listed_names
from slipway.submission.generation import Integer
from slipway.submission.model import SubmissionId

MAX_KEYS_PER_OWNER = 200
KeyName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,62}$")]
_Limit = Annotated[Integer, Field(ge=1, lt=2**53)]


def _duration(given: object) -> object:
    return parse_duration(given) if isinstance(given, str) else given


class KeyRequest(Frozen):
    model_config = Frozen.model_config | {"extra": "forbid"}  # A misspelt limit must not make a key without one.

    name: KeyName
    models: Annotated[tuple[SubmissionId, ...] | None, BeforeValidator(lambda given: listed_names(given) or None)] = (
        Field(None, max_length=100, description="Endpoints, submissions and arenas. Left out, all that its maker owns.")
    )
    requests_per_minute: _Limit | None = None
    tokens_per_minute: _Limit | None = None
    expires: Annotated[timedelta | None, BeforeValidator(_duration)] = Field(
        None, gt=timedelta(), le=timedelta(days=36_500), description="Such as 30d. Left out, never."
    )


class NewKey(Frozen):
    name: str
    key: str = Field(repr=False)
    """Only its digest is stored, so it cannot be shown again."""


class Key(Frozen):
    name: str
    owner: str
    models: tuple[str, ...] | None
    requests_per_minute: int | None
    tokens_per_minute: int | None
    created_at: datetime
    expires_at: datetime | None


def new_secret() -> str:
    return KEY_PREFIX + secrets.token_hex(24)


def digest_of(secret: str) -> str:
    """A key is random and long, so it needs neither salt nor a slow hash."""
    return hashlib.sha256(secret.encode(errors="surrogatepass")).hexdigest()
