"""What the routes ask of the predictor, and what it answers."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from slipway.chat.messages import Chat, Tool, ToolCall
from slipway.chat.protocol import Prediction
from slipway.submission.generation import GenerationParams

MAX_ECHOED_TOKENS = 4096
"""vLLM holds the logits of all of a prompt's tokens at once, and has set no memory aside for them."""

Instance = Chat | str | list[int]
"""A conversation, or a finished prompt as text or as token ids."""


class Wanted(NamedTuple):
    """What the reply may or must be, besides text."""

    schema: Mapping[str, Any] | None = None
    tools: Sequence[Tool] = ()
    """Those that it may call."""
    must_call: bool = False
    only_one_call: bool = False

    @property
    def calls_or_schema(self) -> bool:
        """The model chooses between calling a tool and answering in the schema."""
        return self.schema is not None and bool(self.tools) and not self.must_call

    @property
    def is_constrained(self) -> bool:
        return self.schema is not None or self.must_call or any(tool.get("strict") for tool in self.tools)


class Steering(NamedTuple):
    """Options of sampling that only a request has."""

    logit_bias: Mapping[int, float] = {}
    min_tokens: int = 0
    ignore_eos: bool = False
    top_logprobs: int | None = None
    """How many alternatives to give with each token's log-probability. None gives neither."""


class Scored(NamedTuple):
    """A token by the model's own distribution, before penalties and temperature."""

    logprob: float
    top: Sequence[tuple[int, float]] = ()
    """The likeliest tokens in its place, in order."""


class TokenLogprob(NamedTuple):
    token: bytes
    logprob: float | None
    """None for a prompt's first token."""
    top: Sequence[tuple[bytes, float]] = ()
    """The likeliest first."""
    is_end: bool = False


class CallPiece(NamedTuple):
    """More of one call's arguments."""

    place: int
    id: str
    name: str
    arguments: str
    is_first: bool


class Delta(NamedTuple):
    """What a stream gains."""

    text: str = ""
    reasoning: str = ""
    logprobs: Sequence[TokenLogprob] = ()
    calls: Sequence[CallPiece] = ()


class Call(NamedTuple):
    params: GenerationParams
    seed: int | None = None
    may_shorten: bool = True
    """Otherwise a prompt that does not fit is refused."""
    wanted: Wanted = Wanted()
    steering: Steering = Steering()
    is_ranked: bool = True
    """By the reward model, if there is one."""
    echo: bool = False
    """The log-probabilities and the stream begin with the prompt."""
    is_repeat: bool = False
    """It is a further choice for the same prompt, which counts only once."""
    shows_scores: bool = True
    """The answer gives the log-probability of its reply, even if there is no other candidate."""
    turn: int = 0
    on_step: Callable[[int, int], None] = lambda _input, _output: None
    """Gets the counts of tokens as they are generated."""
    on_delta: Callable[[Delta], None] | None = None

    @property
    def scores_prompt(self) -> bool:
        return self.echo and self.steering.top_logprobs is not None

    @property
    def passes(self) -> int:
        """How often the model reads the prompt."""
        return max(1, self.scores_prompt + bool(self.params.max_output_tokens) + self.wanted.calls_or_schema)


class Answer(Prediction):
    """With what the V1 protocol has no place for."""

    calls: Sequence[ToolCall] = ()
    logprobs: Sequence[TokenLogprob] = ()
    reasoning_tokens: int = 0
    schema_error: str = ""
    """How the reply breaks its schema, where the grammar could not prevent that."""
