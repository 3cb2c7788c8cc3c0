"""How a model's chat template is called. What runs it lives in the pods."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from slipway.chat.messages import Message, Role
from slipway.chat.tools import Tool

Messages = list[dict[str, Any]]
Options = Mapping[str, Any]
"""As `apply_chat_template` takes them: `add_generation_prompt`, `tools`, and the template's own variables."""
RunTemplate = Callable[[Messages, Options], str]

SAMPLE = "A text to look for"
# For each role, the shortest chat that has it.
_CHATS: dict[Role, tuple[Role, ...]] = {
    "user": ("user",),
    "assistant": ("user", "assistant"),
    "system": ("system", "user"),
}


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
    return {"role": message.role, "content": message.text} | {key: value for key, value in optional.items() if value}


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


def taking_plain_text(run: RunTemplate) -> RunTemplate:
    """Some templates show a message only if its content is a list of parts. This gives them that."""
    as_parts: set[object] = set()

    def run_adapted(messages: Messages, options: Options) -> str:
        adapted = [
            {**each, "content": [{"type": "text", "text": each["content"]}]} if each["role"] in as_parts else each
            for each in messages
        ]
        return run(adapted, options)

    for role in _CHATS:
        if SAMPLE not in render_sample(run_adapted, role):
            as_parts.add(role)
            if SAMPLE not in render_sample(run_adapted, role):
                as_parts.remove(role)
    return run_adapted
