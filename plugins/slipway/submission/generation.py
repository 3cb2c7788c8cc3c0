"""Generation parameters, with vLLM's meanings."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from slipway.core.frozen import Frozen

MAX_STOP_WORDS = 64
MAX_STOP_WORD_CHARS = 256


def _refuse_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"Expected a number, but found {str(value).lower()}.")
    return value


Number = Annotated[float, BeforeValidator(_refuse_boolean)]
Integer = Annotated[int, BeforeValidator(_refuse_boolean)]
StopWord = Annotated[str, Field(min_length=1, max_length=MAX_STOP_WORD_CHARS)]


class GenerationParams(Frozen):
    """These defaults are for five templates, and suit role-play. Under `native`, preflight takes the model's own."""

    temperature: Number = Field(1.0, ge=0, le=2, description="Higher is more varied; 0 is greedy, with one candidate.")
    top_p: Number = Field(1.0, gt=0, le=1, description="Keep the likeliest tokens that add up to this probability.")
    min_p: Number = Field(0.0, ge=0, le=1, description="Drop tokens less likely than this share of the likeliest.")
    top_k: Integer = Field(40, ge=-1, le=1_000_000, description="Keep this many likeliest tokens; 0 or -1 keeps all.")
    presence_penalty: Number = Field(0.0, ge=-2, le=2, description="Penalty on a token that the reply has used.")
    frequency_penalty: Number = Field(0.0, ge=-2, le=2, description="Penalty for each use of a token in the reply.")
    repetition_penalty: Number = Field(1.0, gt=0, le=2, description="Above 1, discourages tokens seen so far.")
    stopping_words: tuple[StopWord, ...] = Field(
        ("\n",), max_length=MAX_STOP_WORDS, description="A reply ends before the first of these."
    )
    max_input_tokens: Integer = Field(1024, ge=1, description="The longest prompt, in tokens.")
    max_output_tokens: Integer = Field(64, ge=1, description="The longest reply, in tokens.")
    best_of: Integer = Field(8, ge=1, description="Candidates sampled for each reply; the best is returned.")

    @property
    def given(self) -> dict[str, Any]:
        """Without those that were left to a default."""
        return {name: value for name, value in self if name in self.model_fields_set}

    @property
    def greedy(self) -> bool:
        return self.temperature < 1e-5  # vLLM's threshold

    @property
    def candidates(self) -> int:
        return 1 if self.greedy else self.best_of

    @property
    def window(self) -> int:
        return self.max_input_tokens + self.max_output_tokens
