"""What generates candidates."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from slipway.core.generation import GenerationParams
from slipway.core.protocol import FinishReason


class Sample(NamedTuple):
    text: str
    """It may run past a stop word, and hold special tokens."""
    mean_logprob: float


class Outcome(NamedTuple):
    sample: Sample
    tokens: int
    finish_reason: FinishReason


class Call(NamedTuple):
    """What one request asks of the predictor."""

    params: GenerationParams
    seed: int | None = None
    on_step: Callable[[], None] = lambda: None
    """Called as tokens are generated. It raises to abandon the request."""
    on_text: Callable[[str], None] | None = None
    """Gets each new part of the reply."""


class Job(NamedTuple):
    """What one prompt asks of the engine."""

    prompt: list[int]
    params: GenerationParams
    is_stopped: Callable[[str], bool]
    seed: int | None = None
    on_step: Callable[[], None] = lambda: None
    on_written: Callable[[str], None] | None = None
    """Gets all that a candidate has written so far."""


def plain_samples(engine: "Engine", prompt: list[int], params: GenerationParams) -> list[Sample]:
    job = Job(prompt, params, lambda text: any(word in text for word in params.stopping_words))
    return [outcome.sample for outcome in engine.run(job)]


class Engine(Protocol):
    at_once: int
    """How many calls it takes at a time."""

    def run(self, job: Job) -> list[Outcome]: ...

    def generate(self, prompt: list[int]) -> list[Sample]:
        """With the submission's parameters."""

    def logprobs(self, tokens: list[int]) -> list[float]:
        """Of each token but the first, given those before it."""

    def check(self) -> None:
        """Raise if the engine has died."""

    def close(self) -> None: ...
