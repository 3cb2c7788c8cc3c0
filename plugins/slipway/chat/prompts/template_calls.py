"""How a model's chat template is called. What runs it lives in the pods."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

Messages = list[dict[str, str]]
RunTemplate = Callable[[Sequence[Mapping[str, object]], bool], str]
"""Takes the messages, and whether to add the generation prompt."""

SAMPLE = "A text to look for"
# For each role, the shortest chat that has it.
_CHATS = {"user": ("user",), "assistant": ("user", "assistant"), "system": ("system", "user")}


class TemplateRefusedError(Exception):
    """The template raised, as many do for a system turn or for roles that do not alternate."""


def render_sample(run: RunTemplate, role: str) -> str:
    """A short chat in which that role says `SAMPLE`. Empty if the template refuses it."""
    chat = [{"role": each, "content": SAMPLE if each == role else "Hello"} for each in _CHATS[role]]
    with suppress(TemplateRefusedError):
        return run(chat, role != "assistant")
    return ""


def taking_plain_text(run: RunTemplate) -> RunTemplate:
    """Some templates show a message only if its content is a list of parts. This gives them that."""
    as_parts: set[object] = set()

    def run_adapted(messages: Sequence[Mapping[str, object]], add_generation_prompt: bool) -> str:
        adapted = [
            {**each, "content": [{"type": "text", "text": each["content"]}]} if each["role"] in as_parts else each
            for each in messages
        ]
        return run(adapted, add_generation_prompt)

    for role in _CHATS:
        if SAMPLE not in render_sample(run_adapted, role):
            as_parts.add(role)
            if SAMPLE not in render_sample(run_adapted, role):
                as_parts.remove(role)
    return run_adapted
