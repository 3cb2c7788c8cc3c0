"""The requests that the gate measures. They are of a known size, so that latencies can be compared."""

from typing import Self

from slipway.core.frozen import Frozen
from slipway.submission.generation import GenerationParams

STANDARD_INPUT_TOKENS, STANDARD_OUTPUT_TOKENS = 1024, 64


class Workload(Frozen):
    input_tokens: int = STANDARD_INPUT_TOKENS
    output_tokens: int = STANDARD_OUTPUT_TOKENS
    from_submission: tuple[str, ...] = ()
    """The limits that the submitter gave. For any other, it is the standard size or as much of that as fits."""

    def __str__(self) -> str:
        given = f", by the submission's {' and '.join(self.from_submission)}" if self.from_submission else ""
        return f"{self.input_tokens:,} tokens in and up to {self.output_tokens:,} out{given}"

    @property
    def parameters(self) -> dict[str, int]:
        return {"max_input_tokens": self.input_tokens, "max_output_tokens": self.output_tokens}

    @classmethod
    def of(cls, asked: GenerationParams, served: GenerationParams) -> Self:
        standard = cls().parameters
        given = tuple(name for name in standard if name in asked.given)
        input_tokens, output_tokens = (
            getattr(served, name) if name in given else min(getattr(served, name), size)
            for name, size in standard.items()
        )
        return cls(input_tokens=input_tokens, output_tokens=output_tokens, from_submission=given)
