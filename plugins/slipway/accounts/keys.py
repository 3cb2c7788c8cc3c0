"""The keys with which apps call models."""

import hashlib
import secrets
from datetime import datetime, timedelta
from typing import Annotated

from pydantic import BeforeValidator, Field

from slipway.core.frozen import Frozen
from slipway.core.secrets import KEY_PREFIX
from slipway.core.text import listed_names, parse_duration
from slipway.submission.generation import Integer
from slipway.submission.model import SubmissionId, TeamName

MAX_KEYS_PER_OWNER = 200
PAGES_KEY = "(pages)"
"""What a user asks through Airflow is counted under a key of this name, which has no secret."""
KeyName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,62}$")]
_Limit = Annotated[Integer, Field(ge=1, lt=2**53)]


def read_expiry(given: object) -> object:
    if not isinstance(given, str):
        return given
    return None if given.strip().lower() == "never" else parse_duration(given)


class KeyRequest(Frozen):
    model_config = Frozen.model_config | {"extra": "forbid"}  # A misspelt limit must not make a key without one.

    name: KeyName
    models: Annotated[tuple[SubmissionId, ...] | None, BeforeValidator(lambda given: listed_names(given) or None)] = (
        Field(None, max_length=100, description="Endpoints, submissions and arenas. Left out, all that its owner has.")
    )
    team: TeamName | None = Field(None, description="The team that owns it. Left out, it is yours.")
    requests_per_minute: _Limit | None = None
    tokens_per_minute: _Limit | None = None
    expires: Annotated[timedelta | None, BeforeValidator(read_expiry)] = Field(
        None, gt=timedelta(), le=timedelta(days=36_500), description="Such as 30d. Left out, never."
    )


class NewKey(Frozen):
    name: str
    key: str = Field(repr=False)
    """Only its digest is stored, so it cannot be shown again."""
    owner: str
    warnings: tuple[str, ...] = ()


class Key(Frozen):
    name: str
    owner: str
    models: tuple[str, ...] | None
    requests_per_minute: int | None
    tokens_per_minute: int | None
    created_at: datetime
    expires_at: datetime | None
    last_used_at: datetime | None = None
    """To within a minute."""


def new_secret() -> str:
    return KEY_PREFIX + secrets.token_hex(24)


def digest_of(secret: str) -> str:
    """A key is random and long, so it needs neither salt nor a slow hash."""
    return hashlib.sha256(secret.encode(errors="surrogatepass")).hexdigest()
