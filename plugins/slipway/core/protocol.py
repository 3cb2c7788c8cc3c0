"""What a predictor takes and answers, in KServe's V1 protocol."""

from typing import Annotated

from pydantic import BeforeValidator, ConfigDict, Field

from slipway.core.frozen import Frozen

MAX_REQUEST_BYTES = 1024 * 1024
MAX_INSTANCES = 16

Text = Annotated[str, BeforeValidator(lambda value: "" if value is None else value)]


class Turn(Frozen):
    sender: str
    message: str


class Conversation(Frozen):
    # A misspelt key would otherwise get a reply to an empty conversation.
    model_config = ConfigDict(extra="forbid")

    memory: Text = ""
    prompt: Text = ""
    chat_history: tuple[Turn, ...] = ()
    bot_name: str = Field("Bot", max_length=200)
    user_name: str = Field("User", max_length=200)


class PredictRequest(Frozen):
    instances: tuple[Conversation | str, ...] = Field(min_length=1, max_length=MAX_INSTANCES)


class Candidate(Frozen):
    text: str
    score: float


class Prediction(Frozen):
    model_output: str
    model_input: str
    reward_input: str | None
    candidates: tuple[Candidate, ...]


class PredictResponse(Frozen):
    predictions: tuple[Prediction, ...]


def predict_url(base_url: str, service: str) -> str:
    return f"{base_url.rstrip('/')}/v1/models/{service}:predict"
