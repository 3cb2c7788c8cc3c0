"""What an endpoint keeps of its conversations if its owner turns that on, and how they are read back."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Literal, Self

from pydantic import Field
from pydantic_core import from_json, to_json

from slipway.core.errors import Code, SlipwayError
from slipway.core.frozen import Frozen
from slipway.submission.generation import Integer, Number

TEXT_FORMAT = 1


class TextRule(Frozen):
    model_config = Frozen.model_config | {"extra": "forbid"}

    keep: Literal["sample", "disliked"]
    share: Number = Field(0.01, gt=0, le=1, description="Of the answers, for a sample.")
    days: Integer = Field(7, ge=1, le=7, description="Text is found by its request, which is recorded for a week.")

    def __str__(self) -> str:
        which = f"{100 * self.share:g}% of its answers" if self.keep == "sample" else "answers that get a thumb down"
        return f"{which}, for {self.days} day{'s' * (self.days > 1)}"


class StoredText(Frozen):
    """One object in S3. The gateway only copies bytes, so it is parsed when it is read."""

    format_version: int = TEXT_FORMAT
    path: str
    request: str
    """Without its images."""
    response: str
    """JSON, or a stream's events."""

    @classmethod
    def read(cls, data: bytes) -> Self:
        if (stored := cls.model_validate_json(data)).format_version > TEXT_FORMAT:
            message = f"This text has format {stored.format_version}, and this Slipway reads up to {TEXT_FORMAT}."
            raise SlipwayError(Code.INTERNAL_ERROR, message, "Upgrade Slipway.", permanent=True)
        return stored


class KeptText(Frozen):
    request: dict[str, Any]
    """As it was sent, without its images."""
    chat: dict[str, Any] | None
    """The same as a chat completion's `messages`, `tools` and the like. None if it is not one, nor a Response."""
    reply: str
    tool_calls: tuple[dict[str, str], ...] = ()
    """Each has `name` and `arguments`."""

    @property
    def turns(self) -> list[tuple[str, str]]:
        """For a person to read: who spoke, and what they said."""
        asked = [(each["role"], _said(each)) for each in self.chat["messages"]] if self.chat else []
        reply = _said({"content": self.reply, "tool_calls": self.tool_calls})
        return [*(asked or [("request", to_json(self.request, indent=2).decode())]), ("answer", reply)]

    @classmethod
    def of(cls, stored: StoredText) -> Self:
        """A predictor has answered the request, so it has its API's shape."""
        request, answers = from_json(stored.request), list(_answers(stored.response))
        if stored.path.endswith("/chat/completions"):
            chat = {name: request[name] for name in ("messages", *_CHAT_OPTIONS) if name in request}
            return cls(request=request, chat=chat, **_chat_reply(answers))
        if stored.path.endswith("/responses"):
            return cls(request=request, chat=_as_chat(request), **_response_reply(answers[-1]))
        if stored.path.endswith("/completions"):
            return cls(request=request, chat=None, reply="".join(each["text"] for each in _first_choices(answers)))
        predictions = answers[-1].get("predictions") or [answers[-1].get("prediction") or {}]
        return cls(request=request, chat=None, reply="\n\n".join(each.get("model_output", "") for each in predictions))


_CHAT_OPTIONS = ("tools", "tool_choice", "parallel_tool_calls", "response_format")


def _said(message: dict[str, Any]) -> str:
    content = message.get("content") or ""
    parts = [content] if isinstance(content, str) else [part.get("text", f"[{part.get('type')}]") for part in content]
    functions = (call.get("function", call) for call in message.get("tool_calls") or ())
    calls = (f"{each['name']}({each.get('arguments') or ''})" for each in functions)
    return "\n".join(filter(None, [*parts, *calls]))


def _answers(response: str) -> Iterator[dict[str, Any]]:
    events = [line.removeprefix("data:") for line in response.split("\n") if line.startswith("data:")]
    for each in events or [response]:
        with suppress(ValueError):  # [DONE]
            yield from_json(each)


def _first_choices(answers: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [choice for answer in answers for choice in answer.get("choices", ()) if not choice.get("index")]


def _chat_reply(answers: list[dict[str, Any]]) -> dict[str, Any]:
    pieces = [choice.get("message") or choice.get("delta") or {} for choice in _first_choices(answers)]
    calls: dict[int, dict[str, str]] = {}
    for piece in pieces:
        for place, call in enumerate(piece.get("tool_calls") or ()):
            whole = calls.setdefault(call.get("index", place), {"name": "", "arguments": ""})
            for name in whole:
                whole[name] += call["function"].get(name) or ""
    return {"reply": "".join(piece.get("content") or "" for piece in pieces), "tool_calls": tuple(calls.values())}


def _response_reply(last: dict[str, Any]) -> dict[str, Any]:
    output = last.get("response", last).get("output", ())
    texts = [part.get("text", "") for item in output if item["type"] == "message" for part in item["content"]]
    return {
        "reply": "".join(texts),
        "tool_calls": tuple(_function(item) for item in output if item["type"] == "function_call"),
    }


def _function(item: dict[str, Any]) -> dict[str, str]:
    return {"name": item["name"], "arguments": item["arguments"]}


def _as_chat(request: dict[str, Any]) -> dict[str, Any]:
    given, instructions = request.get("input") or (), request.get("instructions")
    messages: list[dict[str, Any]] = [{"role": "system", "content": instructions}] if instructions else []
    for item in [{"role": "user", "content": given}] if isinstance(given, str) else given:
        if "role" in item:
            messages.append({"role": item["role"], "content": item["content"]})
        elif item.get("type") == "function_call_output":
            messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": item["output"]})
        elif item.get("type") == "function_call":
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": None})
            messages[-1].setdefault("tool_calls", []).append({"id": item["call_id"], "function": _function(item)})
    chat = {
        "messages": messages,
        "tools": [_nested(tool) for tool in request.get("tools") or ()],
        "tool_choice": _nested(request.get("tool_choice")),
        "parallel_tool_calls": request.get("parallel_tool_calls"),
        "response_format": _nested((request.get("text") or {}).get("format")),
    }
    return {name: value for name, value in chat.items() if value not in (None, [])}


def _nested(flat: Any) -> Any:
    """What Responses has beside a `type`, a chat completion has under that type's name."""
    if not isinstance(flat, dict) or flat.keys() <= {"type"}:
        return flat
    return {"type": flat["type"], flat["type"]: {name: value for name, value in flat.items() if name != "type"}}
