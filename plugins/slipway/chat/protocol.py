"""What callers and predictors send each other: requests, answers, stream events and errors."""

import operator
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from slipway.core.errors import RefusalError
from slipway.core.frozen import Frozen

EVENT_STREAM = "text/event-stream"
MAX_INSTANCES = 16
DEFAULT_MODEL = "default"
"""Every predictor answers to this name too."""
OPENAI_PREFIXES = ("/v1", "/openai/v1")
"""The second is where KServe's own runtimes have OpenAI's API."""
ATTACH_PATH = "/attach"
"""Where Airflow asks a shared service to take a submission."""
WAITED = "Slipway-Waited"
"""In a prediction's headers: the seconds for which it queued behind other submissions' requests."""
MAX_SCORED_TOKENS = 512
"""Scoring holds every token's logits at once."""
_MAX_KEYS = 16  # Each unknown key is an error of its own.
FinishReason = Literal["stop", "length"]
Text = Annotated[str, BeforeValidator(lambda value: "" if value is None else value)]


def openai_error(refusal: RefusalError) -> dict[str, Any]:
    status = refusal.status
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    return {"error": {"message": str(refusal), "type": kind, "param": refusal.field, "code": refusal.openai_code}}


def error_body(path: str, refusal: RefusalError) -> dict[str, Any]:
    return {"error": str(refusal)} if "/v1/models/" in path and "/openai/" not in path else openai_error(refusal)


def as_event(data: str, name: str | None = None) -> str:
    return f"event: {name}\ndata: {data}\n\n" if name else f"data: {data}\n\n"


class Abilities(Frozen):
    auto_tools: bool
    """It decides by itself whether to call a tool: its template shows tools, and Slipway can read its calls."""
    tool_format: str | None = None
    """The form in which it writes those calls."""
    forced_tools: bool
    """`tool_choice` may be `required`, or a name."""
    typed_output: bool
    continuation: bool
    """It can continue a last assistant message."""
    logprobs: bool = True
    images: bool = False

    @property
    def claimed(self) -> list[str]:
        return [name for name, value in self if value is True]


class ImageUrl(Frozen):
    url: str


class Turn(Frozen):
    sender: str
    message: str
    images: tuple[ImageUrl, ...] = Field((), fail_fast=True, exclude_if=operator.not_)
    """They come before the message."""


class Conversation(Frozen):
    # A misspelt key would otherwise get a reply to an empty conversation.
    model_config = ConfigDict(extra="forbid")

    memory: Text = ""
    prompt: Text = ""
    # Without fail_fast, a body of 500,000 wrong items would make as many errors, and take gigabytes.
    chat_history: tuple[Turn, ...] = Field((), fail_fast=True)
    bot_name: str = Field("Bot", max_length=200)
    user_name: str = Field("User", max_length=200)

    @model_validator(mode="before")
    @classmethod
    def _has_few_keys(cls, given: object) -> object:
        if isinstance(given, dict) and len(given) > _MAX_KEYS:
            raise ValueError(f"a conversation has {len(cls.model_fields)} keys, and this has {len(given):,}")
        return given


class PredictRequest(Frozen):
    instances: tuple[Annotated[Conversation | str, Field(union_mode="left_to_right")], ...] = Field(
        min_length=1, max_length=MAX_INSTANCES, fail_fast=True
    )
    parameters: dict[str, Any] | None = Field(None, exclude_if=operator.not_)


class Candidate(Frozen):
    text: str
    score: float


class Prediction(Frozen):
    model_output: str
    model_input: str
    reward_input: str | None
    candidates: tuple[Candidate, ...]
    input_tokens: int
    output_tokens: int
    finish_reason: FinishReason
    reasoning: str | None = None
    """What a thinking model wrote before its reply."""
    mean_logprob: float | None = None
    """Of the reply's tokens, by the model's own distribution before temperature and penalties."""
    shortened: bool = False
    """The conversation did not fit, so the model saw only a part of it."""

    @property
    def warnings(self) -> tuple[str, ...]:
        if not self.shortened:
            return ()
        return (f"The conversation was shortened to {self.input_tokens:,} tokens, to fit max_input_tokens.",)


class PredictResponse(Frozen):
    predictions: tuple[Prediction, ...]
    warnings: tuple[str, ...] = ()


class StreamEvent(Frozen):
    """A stream has texts that add up to the reply, and then either the prediction or an error."""

    text: str | None = None
    prediction: Prediction | None = None
    warnings: tuple[str, ...] = ()
    """They come with the prediction."""
    error: str | None = None

    def as_event(self) -> str:
        return as_event(self.model_dump_json(include=self.model_fields_set))


class ScoreRequest(Frozen):
    text: str = Field(min_length=1, max_length=16 * MAX_SCORED_TOKENS)


class Score(Frozen):
    """How well the model predicts a text, or as much of it as fits."""

    logprobs: tuple[float, ...]
    """Of each token but the first, in nats."""
    scored_bytes: int
    """The UTF-8 length of those tokens."""


class RankRequest(Frozen):
    conversation: Conversation
    replies: tuple[str, ...] = Field(min_length=1, max_length=MAX_INSTANCES, fail_fast=True)


class Ranking(Frozen):
    scores: tuple[float, ...]
    """The reward model's, in the order of the replies."""


def with_verb(predict_url: str, verb: Literal["rank", "score", "stream"]) -> str:
    return f"{predict_url.removesuffix(':predict')}:{verb}"


def predict_url(base_url: str, service: str) -> str:
    return f"{base_url.rstrip('/')}/v1/models/{service}:predict"


def described_model(
    name: str, created: int, abilities: Mapping[str, Any] | None, *, is_ready: bool = True
) -> dict[str, Any]:
    """Both protocols have `/v1/models`, so answers there have the keys of both."""
    openai = {"id": name, "object": "model", "created": created, "owned_by": "slipway"}
    return openai | {"name": name, "ready": is_ready, "abilities": abilities}


def listed_models(described: list[dict[str, Any]]) -> dict[str, Any]:
    names = [each["name"] for each in described if each["name"] != DEFAULT_MODEL]
    return {"models": names, "object": "list", "data": described}
