"""The requests of OpenAI's API, as far as Slipway supports them."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BeforeValidator, Field, PlainValidator

from slipway.chat.messages import Chat, Message
from slipway.core.frozen import Frozen
from slipway.core.text import quote, shorten
from slipway.submission.generation import MAX_STOP_WORDS, GenerationParams, Integer, StopWord
from slipway_predictor.engines.engine import Call
from slipway_predictor.http.bodies import RefusalError, validated
from slipway_predictor.http.parameters import Seed, call_with

# These change no reply.
_IGNORED = {"user", "metadata", "safety_identifier", "prompt_cache_key", "service_tier", "parallel_tool_calls"}
# Clients send these values without meaning anything by them.
_NEUTRAL: dict[str, object] = {
    "n": 1,
    "echo": False,
    "store": False,
    "logprobs": False,
    "logit_bias": {},
    "tools": [],
    "tool_choice": "none",
    "modalities": ["text"],
    "response_format": {"type": "text"},
}


def _as_list(given: object) -> object:
    return [given] if isinstance(given, str) else given


def _one_prompt(given: object) -> str | list[int]:
    if isinstance(given, list) and len(given) == 1 and isinstance(given[0], str | list):
        given = given[0]
    if isinstance(given, str):
        return given
    if isinstance(given, list) and given and all(type(token) is int and token >= 0 for token in given):
        return given
    raise ValueError("give one prompt, as text or as a list of token ids")


def _as_text(content: object) -> object:
    if not isinstance(content, list):
        return content or ""
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
        raise ValueError("only parts of the type text are supported")
    return "\n".join(part["text"] for part in content)


def _without_tool_calls(given: object) -> None:
    if given:
        raise ValueError("tools are not supported")


class _StreamOptions(Frozen):
    include_usage: bool | None = None


class _Request(Frozen):
    model: str
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    stop: Annotated[tuple[StopWord, ...], BeforeValidator(_as_list)] = Field(
        (), max_length=MAX_STOP_WORDS, fail_fast=True
    )
    max_tokens: Integer | None = Field(None, ge=1)
    max_completion_tokens: Integer | None = Field(None, ge=1)
    seed: Integer | None = Seed
    truncation: Literal["auto", "disabled"] = "disabled"
    # `call_with` checks these.
    temperature: Any = None
    top_p: Any = None
    presence_penalty: Any = None
    frequency_penalty: Any = None
    best_of: Any = None
    top_k: Any = None
    min_p: Any = None
    repetition_penalty: Any = None

    def call(self, submitted: GenerationParams) -> Call:
        """Its stop words are added to the submission's, which belong to the template."""
        given = {name: value for name, value in self if name in GenerationParams.model_fields}
        most = self.max_completion_tokens or self.max_tokens
        call, _ = call_with(submitted, given | {"max_output_tokens": most, "seed": self.seed}, path=())
        stop_words = tuple(dict.fromkeys(submitted.stopping_words + self.stop))
        params = call.params.model_copy(update={"stopping_words": stop_words})
        return call._replace(params=params, may_shorten=self.truncation == "auto")


class _Message(Frozen):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[str, BeforeValidator(_as_text)] = ""
    tool_calls: Annotated[None, BeforeValidator(_without_tool_calls)] = None


class ChatRequest(_Request):
    messages: tuple[_Message, ...] = Field(min_length=1, fail_fast=True)

    @property
    def instance(self) -> Chat:
        return Chat(
            [Message("system" if each.role == "developer" else each.role, each.content) for each in self.messages]
        )


class CompletionRequest(_Request):
    prompt: Annotated[str | list[int], PlainValidator(_one_prompt)]

    @property
    def instance(self) -> str | list[int]:
        return self.prompt


_Kind = TypeVar("_Kind", bound=_Request)


def read_request(body: object, kind: type[_Kind]) -> _Kind:
    """A parameter that would change the reply, and is not supported, is refused by name."""
    if isinstance(body, dict):
        body = {name: value for name, value in body.items() if value is not None and name not in _IGNORED}
        for name, value in body.items():
            neutral = _NEUTRAL.get(name)
            if name not in kind.model_fields and not (value == neutral and type(value) is type(neutral)):
                how = " with this value" if name in _NEUTRAL else ""
                message = f"The parameter {quote(name)} is not supported{how}. Remove it."
                raise RefusalError(400, message, param=shorten(name), code="unsupported_parameter")
    return validated(body, kind)
