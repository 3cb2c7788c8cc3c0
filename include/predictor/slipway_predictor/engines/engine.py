"""What generates candidates."""

from __future__ import annotations

from collections.abc import Callable, Collection
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

from slipway.chat.protocol import FinishReason
from slipway.submission.generation import GenerationParams
from slipway_predictor.requests import Scored, Steering

if TYPE_CHECKING:  # They load transformers, which the routes do without.
    from slipway_modeling.tokens import Tokens
    from slipway_predictor.grammars.compiler import Grammar
    from slipway_predictor.images.prompts import Images
    from slipway_predictor.reply import Reply


class Sample(NamedTuple):
    reply: Reply
    mean_logprob: float
    """It may be 0 unless the job needs log-probabilities."""
    finish_reason: FinishReason
    schema_error: str = ""


class Job(NamedTuple):
    """What one prompt asks of the engine."""

    prompt: list[int]
    params: GenerationParams
    new_reply: Callable[[], Reply]
    """The engine adds each candidate's tokens to one of these, until it is stopped."""
    seed: int | None
    on_step: Callable[[], None]
    """Called after tokens were added."""
    steering: Steering
    grammar: Grammar | None
    end_ids: Collection[int]
    """The tokens that would end a reply."""
    needs_logprobs: bool
    turn: int
    """Of the jobs that wait inside the engine, the lowest goes first."""
    images: Images | None = None


class Engine(Protocol):
    """Its coroutines run on the server's event loop. Cancelling one frees the engine."""

    at_once: int
    """How many calls it takes at a time."""

    async def run(self, job: Job) -> list[Sample]: ...

    async def logprobs(self, tokens: list[int], top: int) -> list[Scored]:
        """Of each token but the first, given those before it."""

    def check(self) -> None:
        """Raise if the engine has died."""

    def close(self) -> None: ...


class SharedEngine(Engine, Protocol):
    def connected(self) -> AbstractAsyncContextManager[None]:
        """Within it, the running event loop may use the engine and its members."""

    def for_member(self, name: str, tokens: Tokens, adapter: Path | None) -> Engine:
        """For one submission of a shared service. Closing it frees only its adapter."""
