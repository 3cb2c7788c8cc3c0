"""What the answers of chat and completions share: a list of choices, whole or in chunks."""

import json
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from typing import Any

from slipway.chat import protocol
from slipway.chat.protocol import openai_error
from slipway.core.errors import RefusalError
from slipway_predictor.http.service import Stream
from slipway_predictor.requests import Answer, Delta, TokenLogprob

Choice = dict[str, Any]


def usage(answers: Sequence[Answer], n: int) -> dict[str, Any]:
    """A prompt counts once, however many choices it has."""
    prompt, reply = sum(each.input_tokens for each in answers[::n]), sum(each.output_tokens for each in answers)
    details = {"reasoning_tokens": sum(each.reasoning_tokens for each in answers)}
    counts = {"prompt_tokens": prompt, "completion_tokens": reply, "total_tokens": prompt + reply}
    return counts | {"completion_tokens_details": details}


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


async def chunks(
    head: dict[str, Any],
    parts: Stream,
    on_delta: Callable[[int, Delta], Iterable[Choice]],
    on_answer: Callable[[int, Answer], Iterable[Choice]],
    count: Callable[[list[Answer]], dict[str, Any]] | None,
) -> AsyncIterator[str]:
    """With `count`, the last chunk has the usage."""

    def event(place: int, choice: Choice) -> str:
        whole = {"index": place, "logprobs": None, "finish_reason": None} | choice
        return protocol.as_event(json.dumps(head | {"choices": [whole]}))

    async for part in parts:
        if isinstance(part, RefusalError):
            yield protocol.as_event(json.dumps(openai_error(part)))
        elif isinstance(part, list):
            for place, answer in enumerate(part):
                for choice in on_answer(place, answer):
                    yield event(place, choice)
            if count:
                yield protocol.as_event(json.dumps(head | {"choices": [], "usage": count(part)}))
        else:
            for choice in on_delta(*part):
                yield event(part[0], choice)
    yield protocol.as_event("[DONE]")
