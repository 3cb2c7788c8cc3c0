"""Two models' replies to the same conversations, and which of them a reward model prefers."""

import statistics
from collections.abc import Sequence
from typing import Self

from pydantic import Field, computed_field

from slipway.chat.protocol import Conversation
from slipway.core.errors import Problem
from slipway.core.frozen import Frozen
from slipway.core.intervals import wilson_interval

DEFAULT_CONVERSATIONS, MAX_CONVERSATIONS = 30, 200


class ComparisonRequest(Frozen):
    model_config = Frozen.model_config | {"extra": "forbid"}

    a: str = Field(max_length=63)
    b: str = Field(max_length=63)
    judge: str | None = Field(None, max_length=63, description="Whose reward model scores. Default: a's, or else b's.")
    count: int = Field(DEFAULT_CONVERSATIONS, ge=1, le=MAX_CONVERSATIONS, description="Of Slipway's own conversations.")
    conversations: tuple[Conversation, ...] = Field(
        (), max_length=MAX_CONVERSATIONS, fail_fast=True, description="To use in their place."
    )


class Reply(Frozen):
    text: str
    score: float | None
    """None without a judge."""
    seconds: float


class Round(Frozen):
    message: str
    """The conversation's last."""
    a: Reply
    b: Reply

    @computed_field  # type: ignore[prop-decorator]
    @property
    def lead(self) -> int:
        """1 if a won, -1 if b did, and 0 for a tie. An empty reply loses, as it does among candidates."""
        a, b = ((bool(reply.text.strip()), reply.score or 0) for reply in (self.a, self.b))
        return 0 if self.a.text == self.b.text or self.a.score is None else (a > b) - (a < b)


class Contestant(Frozen):
    submission_id: str
    wins: int = 0
    median_latency_s: float = 0
    gpu_seconds_per_reply: float | None = None
    """Of a replica at its capacity. None if that was not measured."""


class Comparison(Frozen):
    a: Contestant
    b: Contestant
    judge: str | None = None
    """None if neither has a reward model. Every round is then a tie."""
    reward_repo: str | None = None
    ties: int = 0
    win_rate: float = 0.5
    """a's, with a tie as half a win."""
    interval: tuple[float, float] = (0, 1)
    """Wilson's, at 95%."""
    winner: str | None = None
    """None while the interval includes a half."""
    rounds: tuple[Round, ...] = ()

    def after(self, rounds: Sequence[Round]) -> Self:
        def tally(contestant: Contestant, lead: int, replies: list[Reply]) -> Contestant:
            latency = round(statistics.median(reply.seconds for reply in replies), 3)
            wins = sum(each.lead == lead for each in rounds)
            return contestant.model_copy(update={"wins": wins, "median_latency_s": latency})

        a, b = tally(self.a, 1, [each.a for each in rounds]), tally(self.b, -1, [each.b for each in rounds])
        ties = len(rounds) - a.wins - b.wins
        low, high = wilson_interval(rate := (a.wins + ties / 2) / len(rounds), len(rounds))
        winner = a.submission_id if low > 0.5 else b.submission_id if high < 0.5 else None
        figures = {"win_rate": round(rate, 3), "interval": (round(low, 3), round(high, 3)), "winner": winner}
        return self.model_copy(update={"a": a, "b": b, "ties": ties, "rounds": tuple(rounds), **figures})


class ComparisonEvent(Frozen):
    """A stream has each round, and then either the comparison or a problem."""

    round: Round | None = None
    comparison: Comparison | None = None
    problem: Problem | None = None
