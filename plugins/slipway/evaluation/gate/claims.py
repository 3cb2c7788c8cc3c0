"""Tries what a service claims, so that no report claims what fails: each ability, and a prompt of its full window."""

import random
from typing import Any

import httpx

from slipway.chat.images import SAMPLE_IMAGE
from slipway.chat.protocol import Abilities
from slipway.core.errors import Code, SlipwayError
from slipway.evaluation.conversations import conversations
from slipway.evaluation.gate.load import Headers, describe, post, send
from slipway.evaluation.stress import Stress
from slipway.planning.workload import Workload
from slipway.settings import GateSettings

_QUESTION = {"role": "user", "content": "Is it raining?"}
_SCHEMA = {"type": "object", "properties": {"now": {"type": "boolean"}}, "required": ["now"]}
_TOOLS = [{"type": "function", "function": {"name": "rain", "description": "Tells.", "parameters": _SCHEMA}}]
_WITH_IMAGE = [{"type": "image_url", "image_url": {"url": SAMPLE_IMAGE}}, {"type": "text", "text": "What is this?"}]
_CHAT = "chat/completions"
_TRIALS: dict[str, tuple[str, dict[str, Any]]] = {
    "auto_tools": (_CHAT, {"messages": [_QUESTION], "tools": _TOOLS}),
    "forced_tools": (_CHAT, {"messages": [_QUESTION], "tools": _TOOLS, "tool_choice": "required"}),
    "typed_output": (
        _CHAT,
        {"messages": [_QUESTION], "response_format": {"type": "json_schema", "json_schema": {"schema": _SCHEMA}}},
    ),
    "continuation": (
        _CHAT,
        {"messages": [_QUESTION, {"role": "assistant", "content": "It"}], "continue_final_message": True},
    ),
    "logprobs": ("completions", {"prompt": "Is it raining?", "echo": True, "logprobs": 2}),
    "images": (_CHAT, {"messages": [{"role": "user", "content": _WITH_IMAGE}], "logprobs": True}),
}
_TOKENS = 4
_IMPOSSIBLE = -9999
_SLOWDOWN = 4
"""How much longer a token may take than in the gate's requests. Attention makes long prompts slower."""


def prove_abilities(base_url: str, model: str, timeout_s: float, headers: Headers = None) -> Abilities:
    """A failure is the platform's, since it made the claim."""
    api = f"{base_url.rstrip('/')}/v1"
    with httpx.Client(headers=headers) as http:
        _, listed = post(http, f"{api}/models/{model}", None, timeout_s)
        if listed is None or "abilities" not in (described := listed.json() if listed.is_success else {}):
            raise _failed("say what it can do", listed)
        abilities = Abilities.model_validate(described["abilities"])
        for name in abilities.claimed:
            route, body = _TRIALS[name]
            _, answer = post(
                http, f"{api}/{route}", body | {"model": model, "max_tokens": _TOKENS, "best_of": 1}, timeout_s
            )
            # A window that is too small for the trial says nothing against the ability.
            if answer is None or not (answer.is_success or "context_length_exceeded" in answer.text):
                raise _failed(f"answer a request for {name}, which it claims", answer)
            if name == "images" and answer.is_success and _is_noise(answer.json()):
                message = "After an image, the model's probabilities are not numbers. Its tower's weights are damaged."
                raise SlipwayError(Code.BAD_WEIGHTS, message, "Upload sound weights, or set images to false.")
    return abilities


def _is_noise(answer: Any) -> bool:
    """The quantizer runs only text, so nothing has tried the tower before."""
    return any(token["logprob"] <= _IMPOSSIBLE for token in answer["choices"][0]["logprobs"]["content"])


def _failed(what: str, answer: httpx.Response | None) -> SlipwayError:
    message = f"The service did not {what} ({'timed out' if answer is None else describe(answer)})."
    remedy = "Read the predictor's log, and check that its image is of the same version as Slipway in Airflow."
    return SlipwayError(Code.INTERNAL_ERROR, message, remedy, permanent=True)


def prove_full_window(
    url: str, tokens: int, workload: Workload, stress: Stress, settings: GateSettings, headers: Headers
) -> Stress:
    """A failure is the platform's. The gate measures any limit that the submitter gave, so this is a default."""
    timeout_s = max(settings.stress_max_s, _SLOWDOWN * stress.mean_s * tokens / workload.input_tokens)
    conversation = next(conversations(tokens, seed=random.getrandbits(32)))
    with httpx.Client(headers=headers) as http:
        outcome = send(http, url, conversation, workload.parameters | {"max_input_tokens": tokens}, timeout_s)
    if outcome.reply is None:
        cause = outcome.error or f"it had no answer after {timeout_s:.0f} s"
        message = f"The platform chose {tokens:,} for max_input_tokens, and a prompt of that length failed: {cause}."
        remedy = "Resubmit with a lower max_input_tokens, and give the platform team the log."
        raise SlipwayError(Code.INTERNAL_ERROR, message, remedy, permanent=True)
    return stress.model_copy(update={"full_window_s": round(outcome.seconds, 3)})
