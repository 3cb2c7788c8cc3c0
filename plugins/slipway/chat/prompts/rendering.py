"""Renders a conversation in a formatter's five templates."""

import string
import sys
from functools import lru_cache
from typing import NamedTuple

from slipway.chat.formatter import Formatter
from slipway.chat.messages import Chat, Message, with_one_system
from slipway.chat.prompts.fit import Draft
from slipway.chat.prompts.pieces import MarkedText


class Prompt(NamedTuple):
    memory: MarkedText
    messages: list[MarkedText]
    """The scene, then each turn."""
    cue: MarkedText
    """The end of the prompt, which the model continues."""

    def joined(self) -> MarkedText:
        return MarkedText.join([self.memory, *self.messages, self.cue])

    def __str__(self) -> str:
        return self.joined().text


def render_prompt(chat: Chat, formatter: Formatter) -> Prompt:
    """Whole, for previews and checks."""
    return FiveTemplates(formatter).parts(Draft.of(chat))


class FiveTemplates:
    def __init__(self, formatter: Formatter) -> None:
        self.by_message = formatter.truncate_by_message
        self._memory, scene, bot, user, self._cue = map(_Template, formatter.templates().values())
        self._by_role = {"scene": scene, "assistant": bot, "user": user}
        # As in Mistral's and Gemma's, where the memory's template opens a turn and the scene's closes it.
        self._scene_closes_memory = scene.closes and (not self._memory.closes or (user.closes and not scene.opens))

    def adapt(self, chat: Chat) -> Chat:
        plain = chat.with_tools_as_text()
        return plain._replace(messages=with_one_system(plain.messages))

    def parts(self, draft: Draft, max_chars: int = sys.maxsize) -> Prompt:
        messages, rendered, room = list(draft.messages), [], max_chars
        begun = messages.pop().text if draft.chat.continues and messages else ""
        if self._scene_closes_memory:
            has_scene = bool(messages) and messages[0].role == "scene"
            if draft.memory is None and has_scene:
                del messages[0]
            elif draft.memory is not None and not has_scene:
                messages.insert(0, Message("scene", ""))
        for message in messages:
            rendered.append(self._by_role[message.role].fill(message.text, draft, room))
            if (room := room - len(rendered[-1])) < 0:
                break
        cue = self._by_role["assistant"].begin(begun, draft) if begun else self._cue.fill("", draft)
        return Prompt(self.render_memory(draft, max_chars), rendered, cue)

    def render(self, draft: Draft, max_chars: int = sys.maxsize) -> MarkedText:
        return self.parts(draft, max_chars).joined()

    def render_memory(self, draft: Draft, max_chars: int) -> MarkedText:
        return MarkedText() if draft.memory is None else self._memory.fill(draft.memory, draft, max_chars)

    def render_with_reply(self, draft: Draft, reply: str) -> MarkedText:
        return self.render(draft) + MarkedText.from_user(reply)


class _Template:
    def __init__(self, template: str) -> None:
        self._parts = [(literal, placeholder) for literal, placeholder, _, _ in string.Formatter().parse(template)]
        self._around = lru_cache(maxsize=1)(self._with_names)
        # Whether there is more than white space before its text, and after it.
        around, _ = self._with_names("", "")
        self.opens, self.closes = bool(around[0].text.strip()), len(around) > 1 and bool(around[-1].text.strip())

    def fill(self, text: str, draft: Draft, max_chars: int = sys.maxsize) -> MarkedText:
        """A template may repeat its text thousands of times, so this stops once it is past `max_chars`."""
        around, without_text = self._around(draft.chat.bot_name, draft.chat.user_name)
        if not text:
            return without_text
        value, kept = MarkedText.from_user(text), around[:1]
        for place in range(1, len(around)):
            kept += [value, around[place]]
            if (max_chars := max_chars - len(value) - len(around[place])) < 0:
                break
        return MarkedText.join(kept)

    def begin(self, text: str, draft: Draft) -> MarkedText:
        """Without what would close the text."""
        around, _ = self._around(draft.chat.bot_name, draft.chat.user_name)
        return around[0] + MarkedText.from_user(text)

    def _with_names(self, bot_name: str, user_name: str) -> tuple[list[MarkedText], MarkedText]:
        """What stands before, between and after the places for its text; and all of that joined."""
        names, runs = {"bot_name": bot_name, "user_name": user_name}, [list[MarkedText]()]
        for literal, placeholder in self._parts:
            runs[-1].append(MarkedText.from_template(literal))
            if placeholder in names:
                runs[-1].append(MarkedText.from_user(names[placeholder]))
            elif placeholder:
                runs.append([])
        around = list(map(MarkedText.join, runs))
        return around, MarkedText.join(around)
