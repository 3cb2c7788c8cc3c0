"""Runs a model's chat template so that it is known which control tokens of the prompt a user typed.

A template is a program, and may do anything with a text. So the characters that control tokens begin with pass through
it masked, and come out marked as the user's.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress

from slipway.chat.prompts.pieces import MarkedText
from slipway.chat.prompts.template_calls import Messages, RunTemplate, TemplateRefusedError

CountControl = Callable[[MarkedText], Counter[str]]
"""Counts the control tokens that a model would get for a text."""

# Halves of surrogate pairs, which no valid text holds.
_FIRST_MASK, _MASKS = 0xDC00, re.compile("([\udc00-\udfff])")
# The assistant's turns come last, since those are what a template's logic usually reads.
_ROLES = ("user", "system", "assistant")


class MaskingTemplate:
    def __init__(self, run: RunTemplate, control_tokens: Iterable[str], count_control: CountControl) -> None:
        self._run, self._count_control = run, count_control
        starts = sorted({token.strip()[0] for token in control_tokens})
        self._masks = {ord(character): _FIRST_MASK + place for place, character in enumerate(starts)}
        self._unmasks = {mask: character for character, mask in self._masks.items()}

    def __call__(self, messages: Messages, add_generation_prompt: bool) -> MarkedText:
        masked = [each | {"content": each["content"].translate(self._masks)} for each in messages]
        safe = self._render(masked, add_generation_prompt)
        if masked != messages:
            with suppress(TemplateRefusedError):
                plain = self._render(messages, add_generation_prompt)
                if plain.text != safe.text:
                    return self._with_fewer_masks(messages, add_generation_prompt, plain, safe)
        return safe

    def _with_fewer_masks(
        self, messages: Messages, add_generation_prompt: bool, prompt: MarkedText, safe: MarkedText
    ) -> MarkedText:
        """For a template that reads what was masked, as one that cuts old reasoning off at `</think>` does.

        It sees all but the control tokens that would get through to the prompt. `safe` shows how many there may be.
        """
        allowed = self._count_control(safe)
        for role in _ROLES:
            if not (added := self._count_control(prompt) - allowed):
                return prompt
            messages = [self._mask_tokens(each, added) if each["role"] == role else each for each in messages]
            prompt = self._render(messages, add_generation_prompt)
        return safe if self._count_control(prompt) - allowed else prompt

    def _mask_tokens(self, message: dict[str, str], tokens: Iterable[str]) -> dict[str, str]:
        content = message["content"]
        for token in map(str.strip, tokens):
            content = content.replace(token, token.translate(self._masks))
        return message | {"content": content}

    def _render(self, messages: Messages, add_generation_prompt: bool) -> MarkedText:
        parts = _MASKS.split(self._run(messages, add_generation_prompt))
        return MarkedText.join(
            MarkedText.from_user(part.translate(self._unmasks)) if place % 2 else MarkedText.from_template(part)
            for place, part in enumerate(parts)
        )
