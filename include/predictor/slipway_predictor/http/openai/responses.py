"""`responses`, without stored state."""

from collections.abc import Iterable
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from slipway.chat.messages import Message, ToolCall
from slipway.core.frozen import Frozen
from slipway.storage.formats import Spec
from slipway.submission.generation import Integer
from slipway_predictor.http.openai.conversation import (
    MAX_TOOLS,
    Arguments,
    Content,
    ConversationRequest,
    Format,
    message_of,
)
from slipway_predictor.http.openai.request import Head, TopLogprobs, refusal
from slipway_predictor.http.openai.response_events import ResponseWriter
from slipway_predictor.http.service import Ask, Part, Writer
from slipway_predictor.requests import Answer, CallPiece, Delta

_STORED = "It needs stored state, and nothing is stored here. Send the whole conversation as input."
_LOGPROBS = "message.output_text.logprobs"


class _Message(Frozen):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class _Call(Frozen):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: Arguments


class _Result(Frozen):
    type: Literal["function_call_output"]
    call_id: str
    output: Content


class _Reasoning(Frozen):
    type: Literal["reasoning"]
    content: Content = Field(default_factory=list)


def _typed(item: Any) -> Any:
    """A message need not say that it is one."""
    if not isinstance(item, dict):
        return item
    if item.get("type") == "item_reference" or item.keys() == {"id"}:
        raise ValueError(f"An item_reference is not supported. {_STORED} Clients do that if you set store to false")
    return item | {"type": item.get("type") or "message"}


def _as_items(given: object) -> object:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


_Item = Annotated[_Message | _Call | _Result | _Reasoning, Field(discriminator="type"), BeforeValidator(_typed)]


class _TextOptions(Frozen):
    format: Format | None = None
    verbosity: Literal["medium"] | None = None


class _ReasoningOptions(Frozen):
    effort: str | None = Field(None, max_length=32)


class ResponsesRequest(ConversationRequest):
    refused: ClassVar[dict[str, str]] = dict.fromkeys(
        ("previous_response_id", "conversation", "prompt", "background", "store"), _STORED
    )

    input: Annotated[tuple[_Item, ...], BeforeValidator(_as_items)] = Field(min_length=1, fail_fast=True)
    instructions: str | None = None
    max_output_tokens: Integer | None = Field(None, ge=1)
    max_tool_calls: Any = None
    """It counts only OpenAI's built-in tools."""
    text: _TextOptions = _TextOptions()
    reasoning: _ReasoningOptions = _ReasoningOptions()
    include: tuple[str, ...] = Field((), fail_fast=True)
    top_logprobs: TopLogprobs = 0
    metadata: dict[str, Any] = Field(default_factory=dict)

    def asks(self, spec: Spec) -> list[Ask]:
        wanted, top = self._wanted(self.text.format or Format()), self.top_logprobs
        opening = [Message("system", self.instructions)] if self.instructions else []
        if not (messages := _messages(self.input)):
            raise refusal("input", "It has only reasoning. Add a message.")
        call = self._call(spec, self.max_output_tokens, top if top or _LOGPROBS in self.include else None, wanted)
        return [(self._chat(opening + messages, self.reasoning.effort, wanted), call)]

    def whole(self, head: Head, answers: list[Answer]) -> dict[str, Any]:
        [answer], writer = answers, self._response_writer(head)
        calls = [CallPiece(place, *call, is_first=True) for place, call in enumerate(answer.calls)]
        writer.add(Delta(answer.model_output, answer.reasoning or "", answer.logprobs, calls))
        writer.finish(answer)
        return writer.response

    def writer(self, head: Head) -> Writer:
        writer = self._response_writer(head)

        def write(part: Part) -> str:
            if isinstance(part, tuple):
                writer.add(part[1])
            elif isinstance(part, list):
                writer.finish(part[0])
            else:
                writer.fail(str(part))
            return writer.take_events()

        return write

    def _response_writer(self, head: Head) -> ResponseWriter:
        repeated = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "tool_choice", "truncation"}
        tools = [{"type": "function", "parameters": None, "strict": None} | tool for tool in self.tools]
        return ResponseWriter(
            head, self.model_dump(include=repeated) | {"tools": tools}, partial(self._without_cue, head)
        )


def _messages(items: Iterable[_Message | _Call | _Result | _Reasoning]) -> list[Message]:
    """An assistant's reasoning, text and calls are separate items, and one message to a template."""
    messages: list[Message] = []
    reasoning = None
    for place, item in enumerate(items):
        if isinstance(item, _Reasoning):
            reasoning = Message.of("assistant", item.content).text or None
            continue
        if isinstance(item, _Result):
            messages.append(message_of("tool", item.output, f"input.{place}.output")._replace(call_id=item.call_id))
        elif isinstance(item, _Message):
            role = "system" if item.role == "developer" else item.role
            messages.append(message_of(role, item.content, f"input.{place}.content"))
        else:
            turn = messages.pop() if messages and messages[-1].role == "assistant" else Message("assistant", "")
            if len(turn.calls) == MAX_TOOLS:
                raise refusal("input", f"A turn may have {MAX_TOOLS} calls. Send fewer.")
            messages.append(turn._replace(calls=[*turn.calls, ToolCall(item.call_id, item.name, item.arguments)]))
        if reasoning and messages[-1].role == "assistant":
            messages[-1] = messages[-1]._replace(reasoning=reasoning)
        reasoning = None
    return messages
