"""What generates candidates."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, Protocol

from slipway.chat.messages import Chat
from slipway.chat.protocol import FinishReason
from slipway.submission.generation import GenerationParams

if TYPE_CHECKING:  # It loads transformers, which the routes do without.
    from slipway_predictor.replies.reply import Reply

Instance = Chat | str | list[int]
"""A conversation, or a finished prompt as text or as token ids."""


class EngineRefusedError(Exception):
    """The engine finds fault with the request."""


class Sample(NamedTuple):
    reply: Reply
    mean_logprob: float
    finish_reason: FinishReason


class Call(NamedTuple):
    """What one request asks of the predictor."""

    params: GenerationParams
    seed: int | None = None
    may_shorten: bool = True
    """Otherwise a prompt that does not fit is refused."""
    on_step: Callable[[], None] = lambda: None
    """Called as tokens are generated. It raises to abandon the request."""
    on_text: Callable[[str], None] | None = None
    """Gets each new part of the reply."""


class Job(NamedTuple):
    """What one prompt asks of the engine."""

    prompt: list[int]
    params: GenerationParams
    new_reply: Callable[[], Reply]
    """The engine adds each candidate's tokens to one of these, until it is stopped."""
    seed: int | None
    on_step: Callable[[], None]


class Engine(Protocol):
    at_once: int
    """How many calls it takes at a time."""

    def run(self, job: Job) -> list[Sample]: ...

    def logprobs(self, tokens: list[int]) -> list[float]:
        """Of each token but the first, given those before it."""

    def check(self) -> None:
        """Raise if the engine has died."""

    def close(self) -> None: ...
