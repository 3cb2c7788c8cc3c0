"""Renders a conversation with a model's own chat template. What runs the template is given, and lives in the pods."""

import re
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import groupby

from slipway.prompts.draft import Draft, Message
from slipway.prompts.pieces import MarkedText

Messages = list[dict[str, str]]
RunTemplate = Callable[[Messages, bool], str]
"""Takes the messages, and whether to add the generation prompt."""

# Halves of surrogate pairs, which no valid text holds.
_FIRST_MASK, _MASKS = 0xDC00, re.compile("([\udc00-\udfff])")
_SAMPLE = "A text to look for"


class TemplateRefusedError(Exception):
    """The template raised, as many do for a system turn or for roles that do not alternate."""


class NativeTemplate:
    """A template is a program, and may do anything with a text. So it is not given the characters that control tokens
    begin with: they pass through it masked, and come out marked as the user's.
    """

    def __init__(self, run: RunTemplate, control_tokens: Iterable[str], *, by_message: bool = True) -> None:
        self.by_message, self._run = by_message, run
        self._masked = sorted({token.strip()[0] for token in control_tokens})
        self._masks = {ord(character): _FIRST_MASK + place for place, character in enumerate(self._masked)}
        self._shows_system = False
        with suppress(TemplateRefusedError):  # Others leave it out without a word.
            self._shows_system = _SAMPLE in run([_message("system", _SAMPLE), _message("user", "Hello")], True)

    def render(self, draft: Draft, max_chars: int = sys.maxsize) -> MarkedText:
        return self._render(draft, add_generation_prompt=True)

    def render_memory(self, draft: Draft, max_chars: int) -> MarkedText:
        return MarkedText.from_user(draft.memory or "")

    def render_with_reply(self, draft: Draft, reply: str) -> MarkedText:
        return self._render(
            draft._replace(messages=[*draft.messages, Message("assistant", reply)]), add_generation_prompt=False
        )

    def end_of_turn(self) -> str:
        """What the template writes after a reply."""
        with suppress(TemplateRefusedError):
            return self._run([_message("user", "Hello"), _message("assistant", _SAMPLE)], False).partition(_SAMPLE)[2]
        return ""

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

    def _run_masked(self, messages: Messages, add_generation_prompt: bool) -> MarkedText:
        masked = [each | {"content": each["content"].translate(self._masks)} for each in messages]
        parts = _MASKS.split(self._run(masked, add_generation_prompt))
        unmask = {mask: character for character, mask in self._masks.items()}
        return MarkedText.join(
            MarkedText.from_user(part.translate(unmask)) if place % 2 else MarkedText.from_template(part)
            for place, part in enumerate(parts)
        )


def _message(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def _joined(texts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, texts))


def _alternating(turns: Messages) -> Messages:
    """Beginning with the user's turn, which may be empty."""
    runs = groupby([_message("user", ""), *turns], key=lambda turn: turn["role"])
    return [_message(role, _joined(turn["content"] for turn in run)) for role, run in runs]
