"""Renders a conversation with a model's own chat template."""

import sys
from collections.abc import Iterable
from contextlib import suppress
from itertools import groupby

from slipway.chat.messages import Message
from slipway.chat.prompts.draft import Draft
from slipway.chat.prompts.masking import CountControl, MaskingTemplate
from slipway.chat.prompts.pieces import MarkedText
from slipway.chat.prompts.template_calls import (
    SAMPLE,
    Messages,
    RunTemplate,
    TemplateRefusedError,
    render_sample,
    taking_plain_text,
)


class NativeTemplate:
    def __init__(
        self, run: RunTemplate, control_tokens: Iterable[str], count_control: CountControl, *, by_message: bool
    ) -> None:
        self.by_message, self._run = by_message, taking_plain_text(run)
        self._run_masked = MaskingTemplate(self._run, control_tokens, count_control)
        self._shows_system = SAMPLE in render_sample(self._run, "system")  # Some leave it out without a word.

    def render(self, draft: Draft, max_chars: int = sys.maxsize) -> MarkedText:
        return self._render(draft, add_generation_prompt=True)

    def render_memory(self, draft: Draft, max_chars: int) -> MarkedText:
        return MarkedText.from_user(draft.memory or "")

    def render_with_reply(self, draft: Draft, reply: str) -> MarkedText:
        return self._render(
            draft._replace(messages=[*draft.messages, Message("assistant", reply)]), add_generation_prompt=False
        )

    def around_reply(self) -> tuple[str, str]:
        """What the template writes before a reply, and after it."""
        before, found, after = render_sample(self._run, "assistant").partition(SAMPLE)
        return (before, after) if found else ("", "")

    def _render(self, draft: Draft, *, add_generation_prompt: bool) -> MarkedText:
        system = _joined([draft.memory or "", *(text for role, text in draft.messages if role == "scene")])
        turns = [_message(role, text) for role, text in draft.messages if role != "scene"]
        if self._shows_system or not system:
            opening = [_message("system", system)] if system else []
            # As it is if the template takes it, since that is what the model's other users send.
            for messages in (opening + turns, opening + _alternating(turns)):
                with suppress(TemplateRefusedError):
                    if messages:
                        return self._run_masked(messages, add_generation_prompt)
        return self._run_masked(_alternating([_message("user", system), *turns]), add_generation_prompt)


def _message(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def _joined(texts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, texts))


def _alternating(turns: Messages) -> Messages:
    """Beginning with the user's turn, which may be empty."""
    runs = groupby([_message("user", ""), *turns], key=lambda turn: turn["role"])
    return [_message(role, _joined(turn["content"] for turn in run)) for role, run in runs]
