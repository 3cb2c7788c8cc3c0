"""What all of OpenAI's requests share: sampling, limits, and which parameters are ignored or refused."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import BeforeValidator, Field

from slipway.core.errors import RefusalError
from slipway.core.frozen import Frozen
from slipway.core.text import quote, shorten
from slipway.storage.formats import Spec
from slipway.submission.generation import MAX_STOP_WORDS, GenerationParams, Integer, Number, StopWord
from slipway_predictor.http.bodies import Seed, call_with, validated
from slipway_predictor.http.service import Ask, Writer
from slipway_predictor.requests import Answer, Call, Instance, Steering, Wanted

MAX_CHOICES = 128
"""Prompts times `n`."""
MAX_TOP_LOGPROBS = 20
MAX_BIASED_TOKENS = 300
# These change no reply.
_IGNORED = {
    *("user", "metadata", "safety_identifier", "service_tier", "store", "prediction", "parallel_tool_calls"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_control"),
    *("client_metadata", "storage_routing", "request_id", "session_id", "chat_id", "litellm_metadata", "usage"),
}
# Clients send these values without meaning anything by them.
_NEUTRAL: dict[str, object] = {
    "echo": False,
    "include_stop_str_in_output": False,
    "modalities": ["text"],
    "n": 1,
    "response_format": {"type": "text"},
    "skip_special_tokens": True,
    "suffix": "",
    "tool_choice": "none",
    "tools": [],
    "use_beam_search": False,
    "verbosity": "medium",
}

TopLogprobs = Annotated[Integer, Field(ge=0, le=MAX_TOP_LOGPROBS)]


class Head(NamedTuple):
    """What every part of one answer repeats."""

    id: str
    created: int
    model: str
    follows_cue: bool
    """Five templates end with a cue such as "Bot:", and the space after it is no part of a message."""


def _as_list(given: object) -> object:
    return [given] if isinstance(given, str) else given


def _few(given: object) -> object:
    if isinstance(given, dict) and len(given) > MAX_BIASED_TOKENS:  # Each wrong one would be an error of its own.
        raise ValueError(f"it may have {MAX_BIASED_TOKENS} tokens")
    return given


class OpenAIRequest(Frozen):
    refused: ClassVar[dict[str, str]] = {}
    """Parameters that this route refuses unless they are false, with the reason."""

    model: str
    stream: bool = False
    stream_options: dict[str, Any] = Field(default_factory=dict)
    stop: Annotated[tuple[StopWord, ...] | None, BeforeValidator(_as_list)] = Field(
        None, max_length=MAX_STOP_WORDS, fail_fast=True
    )
    seed: Integer | None = Seed
    truncation: Literal["auto", "disabled"] = "disabled"
    logit_bias: Annotated[
        dict[Annotated[int, Field(ge=0)], Annotated[Number, Field(ge=-100, le=100)]], BeforeValidator(_few)
    ] = Field(default_factory=dict)
    min_tokens: Integer = Field(0, ge=0)
    ignore_eos: bool = False
    # `call_with` checks these.
    temperature: Any = None
    top_p: Any = None
    presence_penalty: Any = None
    frequency_penalty: Any = None
    best_of: Any = None
    top_k: Any = None
    min_p: Any = None
    repetition_penalty: Any = None

    @abstractmethod
    def asks(self, spec: Spec) -> list[Ask]:
        """One for each choice."""

    @abstractmethod
    def whole(self, head: Head, answers: list[Answer]) -> dict[str, Any]: ...

    @abstractmethod
    def writer(self, head: Head) -> Writer:
        """For one stream."""

    def _call(self, spec: Spec, max_tokens: int | None, top_logprobs: int | None, wanted: Wanted, n: int = 1) -> Call:
        given = {name: value for name, value in self if name in GenerationParams.model_fields}
        given |= {"max_output_tokens": max_tokens or None, "seed": self.seed}
        call, _ = call_with(spec.generation_params, given, path=())
        changes: dict[str, object] = {"stopping_words": self._stop_words(spec)}
        if max_tokens == 0:
            changes["max_output_tokens"] = 0
        if not (is_ranked := n == 1 and top_logprobs is None):
            if self.best_of not in (None, 1, n):
                raise refusal("best_of", "With n or logprobs you get the model's own samples. Leave best_of out.")
            changes["best_of"] = 1
        params = call.params.model_copy(update=changes)
        self._check_length(params, wanted)
        return call._replace(
            params=params,
            may_shorten=self.truncation == "auto",
            wanted=wanted,
            steering=Steering(self.logit_bias, self.min_tokens, self.ignore_eos, top_logprobs),
            is_ranked=is_ranked,
            shows_scores=False,
        )

    def _stop_words(self, spec: Spec) -> tuple[str, ...]:
        """Five templates need theirs to end a turn, as a model's own template needs its EOS."""
        replaces = self.ignore_eos or (spec.formatter.native and self.stop is not None)
        kept = () if replaces else spec.generation_params.stopping_words
        return tuple(dict.fromkeys(kept + (self.stop or ())))

    def _check_length(self, params: GenerationParams, wanted: Wanted) -> None:
        if self.min_tokens > params.max_output_tokens:
            raise refusal("min_tokens", f"A reply may have only {params.max_output_tokens:,} tokens here. Lower it.")
        for name in ("min_tokens", "ignore_eos"):
            if getattr(self, name) and wanted.is_constrained:
                raise refusal(name, "A schema, or a forced or strict tool, decides where the reply ends. Leave it out.")


def refusal(param: str, message: str) -> RefusalError:
    return RefusalError(400, f"{param}: {message}", field=param)


def choices_of(instances: Sequence[Instance], call: Call, n: int) -> list[Ask]:
    """Each is sampled by itself, since the pod is sized for the submission's candidates and no more."""
    if len(instances) * n > MAX_CHOICES:
        raise refusal("n", f"A request may ask for {MAX_CHOICES} choices in all. Send fewer prompts, or lower it.")
    seeds = [None if call.seed is None else (call.seed + place) % 2**63 for place in range(n)]
    return [
        (instance, call._replace(seed=seed, is_repeat=place > 0))
        for instance in instances
        for place, seed in enumerate(seeds)
    ]


def read_request(body: object, kind: type[OpenAIRequest]) -> OpenAIRequest:
    """A parameter that would change the reply, and is not supported, is refused by name."""
    if isinstance(body, dict):
        body = {name: value for name, value in body.items() if value is not None}
        for name, value in body.items():
            is_neutral = value == _NEUTRAL.get(name) and type(value) is type(_NEUTRAL[name])
            is_known = name in kind.model_fields or name in _IGNORED or is_neutral
            is_refused = bool(value) if name in kind.refused else not is_known
            if is_refused:
                how = " with this value" if name in _NEUTRAL else ""
                message = f"The parameter {quote(name)} is not supported{how}. {kind.refused.get(name, 'Remove it.')}"
                raise RefusalError(400, message, field=shorten(name), openai_code="unsupported_parameter")
    return validated(body, kind)
