"""Calls a model's chat template, so that it is known which control tokens it wrote. What runs it lives in the pods.

A template is a program, and may do anything with a text. So the characters that control tokens begin with pass through
it masked, and come out marked as the user's.
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from slipway.chat.messages import Message, Role, Tool, ToolCall
from slipway.chat.prompts.pieces import MarkedText

Messages = list[dict[str, Any]]
Options = Mapping[str, Any]
"""As `apply_chat_template` takes them: `add_generation_prompt`, `tools`, and the template's own variables."""
RunTemplate = Callable[[Messages, Options], str]
CALL_ID_CHARS = 9
"""Mistral's templates refuse an id of any other length."""
SAMPLE = "A text to look for"
# For each role, the shortest chat that has it.
_CHATS: dict[Role, tuple[Role, ...]] = {
    "user": ("user",),
    "assistant": ("user", "assistant"),
    "system": ("system", "user"),
}
CountControl = Callable[[MarkedText], Counter[str]]
"""Counts the control tokens that a model would get for a text."""
# Halves of surrogate pairs, which no valid text holds.
_FIRST_MASK, _MASKS = 0xDC00, re.compile("([\udc00-\udfff])")
# The assistant's turns come last, since those are what a template's logic usually reads.
_ROLES = ("tool", "user", "system", "assistant")


class TemplateRefusedError(Exception):
    """The template raised, as many do for a system turn or for roles that do not alternate."""


def for_template(message: Message) -> dict[str, Any]:
    """In transformers' shape, which is OpenAI's but for arguments that are an object."""
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": json.loads(call.arguments)}}
        for call in message.calls
    ]
    optional = {
        "name": message.name,
        "reasoning_content": message.reasoning,
        "tool_calls": calls,
        "tool_call_id": message.call_id,
    }
    parts = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in message.parts]
    return {"role": message.role, "content": parts or message.text} | {
        key: value for key, value in optional.items() if value
    }


def tools_option(tools: Sequence[Tool]) -> dict[str, Any]:
    return {"tools": [{"type": "function", "function": dict(tool)} for tool in tools]} if tools else {}


def try_rendering(run: RunTemplate, messages: Sequence[Message], options: Options) -> str:
    """Empty if the template refuses."""
    with suppress(TemplateRefusedError):
        return run(list(map(for_template, messages)), options)
    return ""


def render_sample(run: RunTemplate, role: Role) -> str:
    """A short chat in which that role says `SAMPLE`."""
    chat = [Message(each, SAMPLE if each == role else "Hello") for each in _CHATS[role]]
    return try_rendering(run, chat, {"add_generation_prompt": role != "assistant"})


def adapted(run: RunTemplate) -> RunTemplate:
    """Gives a template messages in the shapes that it shows, which trials find."""
    changes: list[Callable[[dict[str, Any]], dict[str, Any]]] = []

    def run_adapted(messages: Messages, options: Options) -> str:
        for change in changes:
            messages = list(map(change, messages))
        return run(messages, options)

    def adopt_if_it_helps(change: Callable[[dict[str, Any]], dict[str, Any]], render: Callable[[], str]) -> None:
        if SAMPLE not in render():
            changes.append(change)
            if SAMPLE not in render():
                changes.pop()

    def render_call(arguments: str, reasoning: str | None) -> str:
        turn = Message("assistant", "", [ToolCall("a" * CALL_ID_CHARS, "f", arguments)], reasoning=reasoning)
        return try_rendering(run_adapted, [Message("user", "Hello"), turn], {})

    for role in _CHATS:
        adopt_if_it_helps(partial(_with_parts, role), partial(render_sample, run_adapted, role))
    adopt_if_it_helps(_with_arguments_as_text, partial(render_call, json.dumps({"a": SAMPLE}), None))
    adopt_if_it_helps(_with_thinking, partial(render_call, "{}", SAMPLE))
    return run_adapted


def _with_parts(role: Role, message: dict[str, Any]) -> dict[str, Any]:
    if message["role"] != role or not isinstance(message["content"], str):
        return message
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def _with_arguments_as_text(message: dict[str, Any]) -> dict[str, Any]:
    """As DeepSeek's templates want them."""
    calls = [
        call | {"function": function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}}
        for call in message.get("tool_calls", ())
        for function in [call["function"]]
    ]
    return message | {"tool_calls": calls} if calls else message


def _with_thinking(message: dict[str, Any]) -> dict[str, Any]:
    """gpt-oss's name for reasoning. Its template refuses a call that has both that and text."""
    has_both = message["content"] and "tool_calls" in message
    return (
        message | {"thinking": message["reasoning_content"]}
        if "reasoning_content" in message and not has_both
        else message
    )


class MaskingTemplate:
    def __init__(self, run: RunTemplate, control_tokens: Iterable[str], count_control: CountControl) -> None:
        self._run, self._count_control = run, count_control
        tokens = {token.strip() for token in control_tokens}
        self._words = list(filter(str.isidentifier, tokens))
        starts = sorted({token[0] for token in tokens})
        self._masks = {ord(character): _FIRST_MASK + place for place, character in enumerate(starts)}
        self._unmasks = {mask: character for character, mask in self._masks.items()}

    def __call__(self, messages: Messages, options: Options) -> MarkedText:
        masked = _map_texts([messages, options], self._mask_starts)
        safe = self._render(*masked)
        if masked != [messages, options]:
            with suppress(TemplateRefusedError):
                plain = self._render(messages, options)
                if plain.text != safe.text:
                    return self._with_fewer_masks(messages, options, plain, safe)
        return safe

    def _with_fewer_masks(
        self, messages: Messages, options: Options, prompt: MarkedText, safe: MarkedText
    ) -> MarkedText:
        """For a template that reads what was masked, as one that cuts old reasoning off at `</think>` does.

        It sees all but the control tokens that would get through to the prompt. `safe` shows how many there may be.
        """
        allowed = self._count_control(safe)
        for role in _ROLES:
            if not (added := self._count_control(prompt) - allowed):
                return prompt
            messages = [self._mask_tokens(each, added) if each["role"] == role else each for each in messages]
            prompt = self._render(messages, options := self._mask_tokens(options, added))
        return safe if self._count_control(prompt) - allowed else prompt

    def _mask_starts(self, text: str) -> str:
        """A template must still find its keys and roles, even if a control token begins with a letter."""
        is_harmless = text.isidentifier() and not any(word in text for word in self._words)
        return text if is_harmless else text.translate(self._masks)

    def _mask_tokens(self, value: Any, tokens: Iterable[str]) -> Any:
        def mask(text: str) -> str:
            for token in map(str.strip, tokens):
                text = text.replace(token, token.translate(self._masks))
            return text

        return _map_texts(value, mask)

    def _render(self, messages: Messages, options: Options) -> MarkedText:
        parts = _MASKS.split(self._run(messages, options))
        return MarkedText.join(
            MarkedText.from_user(part.translate(self._unmasks)) if place % 2 else MarkedText.from_template(part)
            for place, part in enumerate(parts)
        )


def _map_texts(value: Any, change: Callable[[str], str]) -> Any:
    """Keys too, since a caller names a tool's parameters."""
    if isinstance(value, dict):
        return {change(key): _map_texts(each, change) for key, each in value.items()}
    if isinstance(value, list):
        return [_map_texts(each, change) for each in value]
    return change(value) if isinstance(value, str) else value
