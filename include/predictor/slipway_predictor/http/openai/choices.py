"""What the answers of chat and completions share: a list of choices, whole or in chunks."""

import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from pydantic_core import to_json

from slipway.chat import protocol
from slipway.chat.protocol import openai_error
from slipway.core.errors import RefusalError
from slipway_predictor.http.service import Part, Writer
from slipway_predictor.requests import Answer, Delta, TokenLogprob

Choice = dict[str, Any]


def usage(answers: Sequence[Answer], n: int) -> dict[str, Any]:
    """A prompt counts once, however many choices it has."""
    prompt, reply = sum(each.input_tokens for each in answers[::n]), sum(each.output_tokens for each in answers)
    details = {"reasoning_tokens": sum(each.reasoning_tokens for each in answers)}
    counts = {"prompt_tokens": prompt, "completion_tokens": reply, "total_tokens": prompt + reply}
    return counts | {"completion_tokens_details": details}


def schema_error(answer: Answer) -> dict[str, str]:
    return {"schema_error": answer.schema_error} if answer.schema_error else {}


def token_text(token: bytes) -> str:
    """A part of a character is spelt out, as at OpenAI."""
    try:
        return token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)


def message_logprobs(logprobs: Iterable[TokenLogprob]) -> list[dict[str, Any]]:
    """As chat and responses have them, without the token that ended the reply."""

    def shown(token: bytes, logprob: float | None) -> dict[str, Any]:
        return {"token": token_text(token), "bytes": list(token), "logprob": logprob}

    return [
        shown(each.token, each.logprob) | {"top_logprobs": [shown(*other) for other in each.top]}
        for each in logprobs
        if not each.is_end
    ]


def chunk_writer(
    head: dict[str, Any],
    on_delta: Callable[[int, Delta], Iterable[Choice]],
    on_answer: Callable[[int, Answer], Iterable[Choice]],
    count: Callable[[list[Answer]], dict[str, Any]] | None,
) -> Writer:
    """With `count`, the last chunk has the usage."""
    before, after = protocol.as_event(json.dumps(head | {"choices": [None]})).rsplit("null", 1)

    def events(place: int, choices: Iterable[Choice]) -> str:
        plain = {"index": place, "logprobs": None, "finish_reason": None}
        return "".join([before + to_json(plain | each, ensure_ascii=True).decode() + after for each in choices])

    def write(part: Part) -> str:
        if isinstance(part, tuple):
            return events(part[0], on_delta(*part))
        if isinstance(part, RefusalError):
            last = protocol.as_event(json.dumps(openai_error(part)))
        else:
            last = "".join(events(place, on_answer(place, answer)) for place, answer in enumerate(part))
            last += protocol.as_event(json.dumps(head | {"choices": [], "usage": count(part)})) if count else ""
        return last + protocol.as_event("[DONE]")

    return write
