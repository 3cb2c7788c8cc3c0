"""An arena, its leaderboard and its battles, as users see them."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from slipway.accounts.rights import Rights
from slipway.core.frozen import Frozen
from slipway.core.spreadsheets import csv_table
from slipway.core.text import listed_names
from slipway.serving.feedback import Thumbs
from slipway.submission.generation import Integer
from slipway.submission.model import EndpointName, Name

MAX_MEMBERS = 200
"""Retired ones included, since their battles still count."""
Voters = Literal["owner", "anyone"]
Winner = Literal["a", "b", "tie"]


class Rules(Frozen):
    """What an arena's owner decides."""

    model_config = Frozen.model_config | {"extra": "forbid"}

    guests: Annotated[tuple[Name, ...], BeforeValidator(listed_names)] = Field(
        (), max_length=200, description="The other Airflow users whose submissions may join, and who may vote."
    )
    endpoint: EndpointName | None = Field(None, description="A clear winner goes there as a canary.")
    voters: Voters = Field("owner", description="Whose votes on the pages count: the owner's side, or anyone's.")
    min_battles: Integer = Field(100, ge=1, lt=2**31, description="No member is retired before it has this many.")
    max_battles: Integer = Field(
        5000, ge=1, lt=2**31, description="Of two members that each have this many, the lower is retired."
    )


def may_vote(rights: Rights, owner: str, rules: Rules) -> bool:
    return rules.voters == "anyone" or rights.owns(owner) or rights.user in rules.guests


class Membership(Frozen):
    name: str
    """The arena's."""
    retired: str | None = None
    """Why."""


class Standing(Frozen):
    submission_id: str
    model_name: str
    rating: float
    low: float
    high: float
    """Its interval, at 95%."""
    battles: int
    """Those that got a vote."""
    retired: bool
    why_retired: str | None
    battling: bool
    """It is neither retired nor ended."""
    state: str
    """In words: battling, winner, retired, or what became of it."""
    latency_s: float | None
    """The gate's median."""
    gpu_seconds_per_1000: float | None
    """For that many replies, from a replica at its capacity."""
    is_best_value: bool
    """It is battling, and no other that battles is at least as good and as cheap, and better in one."""
    thumbs: Thumbs | None


class ArenaSummary(Frozen):
    name: str
    owner: str
    rules: Rules
    members: int
    battles: int


class Arena(ArenaSummary):
    leaderboard: tuple[Standing, ...]
    """Best first, and those without a battle last."""
    winner: str | None = None
    """The last one left, if it has retired another."""
    promotion: str | None
    """What became of its latest winner."""


class Battle(Frozen):
    id: str
    a: dict[str, Any]
    b: dict[str, Any]
    """An assistant's message."""


class Opponents(Frozen):
    """The submissions that gave a battle's replies."""

    a: str
    b: str


def as_csv(leaderboard: Iterable[Standing]) -> str:
    names = [name for name in Standing.model_fields if name not in ("thumbs", "state")]
    return csv_table(
        [*names, "thumbs_up", "thumbs_down"],
        (
            [*(getattr(each, name) for name in names), *((each.thumbs.up, each.thumbs.down) if each.thumbs else (0, 0))]
            for each in leaderboard
        ),
    )
