"""`chat/completions`."""

from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from slipway.chat.messages import Message, ToolCall
from slipway.core.frozen import Frozen
from slipway.storage.formats import Spec
from slipway.submission.generation import Integer
from slipway_predictor.http.openai.choices import Choice, chunk_writer, message_logprobs, schema_error, usage
from slipway_predictor.http.openai.conversation import (
    MAX_TOOLS,
    Arguments,
    Content,
    ConversationRequest,
    Format,
    message_of,
)
from slipway_predictor.http.openai.request import MAX_CHOICES, Head, TopLogprobs, choices_of, refusal
from slipway_predictor.http.service import Ask, Writer
from slipway_predictor.requests import Answer, Delta


class _Function(Frozen):
    name: str
    arguments: Arguments = "{}"


class _Call(Frozen):
    id: str
    function: _Function


class _Message(Frozen):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = Field(default_factory=list)
    name: str | None = None
    reasoning: str | None = Field(None, validation_alias=AliasChoices("reasoning", "reasoning_content"))
    tool_calls: Annotated[tuple[_Call, ...], BeforeValidator(lambda given: given or ())] = Field(
        (), max_length=MAX_TOOLS, fail_fast=True
    )
    tool_call_id: str | None = None

    def as_message(self, place: int) -> Message:
        calls = [ToolCall(call.id, call.function.name, call.function.arguments) for call in self.tool_calls]
        role = "system" if self.role == "developer" else self.role
        message = message_of(role, self.content, f"messages.{place}.content")
        return message._replace(calls=calls, call_id=self.tool_call_id, name=self.name, reasoning=self.reasoning)


def _flat(given: Any) -> Any:
    """Responses have the schema beside the type, and chat one level down."""
    inner = given.get("json_schema") if isinstance(given, dict) else None
    return {"schema": inner.get("schema"), "type": given.get("type")} if isinstance(inner, dict) else given


class ChatRequest(ConversationRequest):
    messages: tuple[_Message, ...] = Field(min_length=1, fail_fast=True)
    max_tokens: Integer | None = Field(None, ge=1)
    max_completion_tokens: Integer | None = Field(None, ge=1)
    n: Integer = Field(1, ge=1, le=MAX_CHOICES)
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    response_format: Annotated[Format, BeforeValidator(_flat)] = Format()
    reasoning_effort: str | None = Field(None, max_length=32)
    add_generation_prompt: bool = True

    def asks(self, spec: Spec) -> list[Ask]:
        if not (self.add_generation_prompt or self.continue_final_message):
            raise refusal("add_generation_prompt", "It may be false only with continue_final_message.")
        if self.top_logprobs and not self.logprobs:
            raise refusal("top_logprobs", "It needs logprobs. Set that to true.")
        wanted, top = self._wanted(self.response_format), self.top_logprobs if self.logprobs else None
        messages = [message.as_message(place) for place, message in enumerate(self.messages)]
        chat = self._chat(messages, self.reasoning_effort, wanted)
        call = self._call(spec, self.max_completion_tokens or self.max_tokens, top, wanted, self.n)
        return choices_of([chat], call, self.n)

    def whole(self, head: Head, answers: list[Answer]) -> dict[str, Any]:
        choices = [
            {"index": place, "message": self._message(head, answer), "finish_reason": _finish_reason(answer)}
            | self._logprobs(Delta(logprobs=answer.logprobs))
            | schema_error(answer)
            for place, answer in enumerate(answers)
        ]
        return _head(head, "chat.completion") | {"choices": choices, "usage": usage(answers, self.n)}

    def writer(self, head: Head) -> Writer:
        has_text: dict[int, bool] = {}

        def begin(place: int) -> Iterator[Choice]:
            if place not in has_text:
                has_text[place] = False
                yield {"delta": {"role": "assistant", "content": ""}}

        def on_delta(place: int, delta: Delta) -> Iterator[Choice]:
            yield from begin(place)
            text = delta.text if has_text[place] else self._without_cue(head, delta.text)
            has_text[place] |= bool(text)
            if text or delta.reasoning or delta.logprobs:
                yield {"delta": {"content": text} | _reasoning(delta.reasoning)} | self._logprobs(delta)
            for piece in delta.calls:
                more = {"function": {"arguments": piece.arguments}}
                shown = _shown(ToolCall(piece.id, piece.name, piece.arguments)) if piece.is_first else more
                yield {"delta": {"tool_calls": [{"index": piece.place} | shown]}}

        def on_answer(place: int, answer: Answer) -> Iterator[Choice]:
            yield from begin(place)
            yield {"delta": {}, "finish_reason": _finish_reason(answer)} | schema_error(answer)

        count = partial(usage, n=self.n) if self.stream_options.get("include_usage") else None
        return chunk_writer(_head(head, "chat.completion.chunk"), on_delta, on_answer, count)

    def _message(self, head: Head, answer: Answer) -> dict[str, Any]:
        text = self._without_cue(head, answer.model_output)
        calls = {"content": text or None, "tool_calls": list(map(_shown, answer.calls))} if answer.calls else {}
        return {"role": "assistant", "content": text, "refusal": None} | calls | _reasoning(answer.reasoning)

    def _logprobs(self, delta: Delta) -> dict[str, Any]:
        return {"logprobs": {"content": message_logprobs(delta.logprobs), "refusal": None} if self.logprobs else None}


def _head(head: Head, kind: str) -> dict[str, Any]:
    return {"id": f"chatcmpl-{head.id}", "object": kind, "created": head.created, "model": head.model}


def _reasoning(text: str | None) -> dict[str, str]:
    """OpenAI's chat has no field for it. Clients read vLLM's or DeepSeek's."""
    return {"reasoning": text, "reasoning_content": text} if text else {}


def _shown(call: ToolCall) -> dict[str, Any]:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _finish_reason(answer: Answer) -> str:
    return "tool_calls" if answer.calls and answer.finish_reason == "stop" else answer.finish_reason
