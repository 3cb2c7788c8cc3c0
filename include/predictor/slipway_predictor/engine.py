"""What generates candidates."""

from typing import NamedTuple, Protocol


class Sample(NamedTuple):
    text: str
    """It may run past a stop word, and hold special tokens."""
    mean_logprob: float


class Engine(Protocol):
    at_once: int
    """How many calls of `generate` or `logprobs` it takes at a time."""

    def generate(self, prompt: list[int]) -> list[Sample]: ...

    def logprobs(self, tokens: list[int]) -> list[float]:
        """Of each token but the first, given those before it."""

    def check(self) -> None:
        """Raise if the engine has died."""

    def close(self) -> None: ...
