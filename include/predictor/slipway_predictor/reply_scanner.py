"""Splits what a model writes into reasoning, text and calls, and finds where a stop word ends it.

It keeps only the few characters that are still in doubt, so a token costs the same however long the reply is.
"""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from slipway.chat.prompts.pieces import MarkedText
from slipway.chat.reasoning import MARKS, may_yet_open, opening_of
from slipway_predictor.calls.forms import NEW_MESSAGE, Form

_NOTHING = MarkedText()
_PREAMBLE = "<|channel|>commentary<|message|>"  # What gpt-oss says to the user before a call.


class Certain(NamedTuple):
    """What no later token can change. The text and the reasoning have no special tokens."""

    text: str = ""
    reasoning: str = ""
    calls: MarkedText = _NOTHING
    """From the first call on."""
    thought_calls: MarkedText = _NOTHING
    """Reasoning from a call on. It is that call only if the reasoning is never closed."""


class _Stage(Enum):
    """In the order in which a reply passes through them."""

    BEFORE_REASONING = auto()
    REASONING = auto()
    BEFORE_OPENING_MARK = auto()
    BEFORE_TEXT = auto()
    TEXT = auto()
    CALLS = auto()
    ENDED = auto()


def start_of_first(text: str, words: Sequence[str]) -> int:
    """The text's length if it holds none of them."""
    return min((place for word in words if (place := text.find(word)) >= 0), default=len(text))


def _start_of_unfinished(text: str, words: Sequence[str]) -> int:
    """Where the text's end begins to spell one of them, or else its length."""
    earliest = len(text)
    for word in words:
        start = text.find(word[0], max(0, len(text) - len(word)), earliest)
        while start >= 0 and not word.startswith(text[start:]):
            start = text.find(word[0], start + 1, earliest)
        earliest = earliest if start < 0 else start
    return earliest


def _without_leading_space(text: MarkedText) -> MarkedText:
    return text[len(text) - len(text.text.lstrip()) :]


class ReplyScanner:
    """Its fields are immutable, so a shallow copy can try out text that is not final.

    Stop words count only in the text. A line end among them would otherwise end all reasoning at once.
    """

    def __init__(
        self, left_open: str, opening_mark: str, words: tuple[str, ...], closings: tuple[str, ...], form: Form | None
    ) -> None:
        """`closings` end the text as `words` do, and calls too."""
        self._opening_mark, self._words, self._closings, self._form = opening_mark, words + closings, closings, form
        self._call_openings, self._first_openings = (form.openings, form.first_openings) if form else ((), ())
        self._reasoning_closings: tuple[str, ...] = ()
        self._reasoning_marks: frozenset[str] = frozenset()
        """The first characters of all that could end the reasoning."""
        self._thinks_of_calls = False
        self._first_characters = frozenset(word[0] for word in (*self._words, *self._call_openings))
        self._stage, self._skips_space = _Stage.BEFORE_REASONING, False
        self._held = MarkedText.from_template(left_open)
        """In doubt, as it was written. A stop word may hold a special token."""
        self._shown = ""
        """In doubt, without special tokens. A stop word may only appear once they are left out."""
        self._stoppable = 0
        """How many of the last characters came after `min_tokens`."""
        self.is_stopped = False

    @property
    def has_reasoning(self) -> bool:
        return bool(self._reasoning_closings)

    @property
    def is_reasoning(self) -> bool:
        return self._stage is _Stage.REASONING

    @property
    def has_only_reasoning(self) -> bool:
        is_before_reply = self._stage in (_Stage.BEFORE_OPENING_MARK, _Stage.BEFORE_TEXT) and not self._held
        return self._stage is _Stage.REASONING or (is_before_reply and self.has_reasoning)

    def add(self, text: str, *, is_special: bool, may_stop: bool) -> Certain:
        if not (is_special or self._held.text or self._shown):  # Most tokens take one of these two ways.
            if self._stage is _Stage.TEXT and self._first_characters.isdisjoint(text):
                return Certain(text)
            if self._stage is _Stage.REASONING and not self._thinks_of_calls and self._reasoning_marks.isdisjoint(text):
                return Certain(reasoning=text)
        self._held += MarkedText.from_template(text) if is_special else MarkedText.from_user(text)
        self._stoppable += len(text) if may_stop else 0
        return self._scan(is_last=False)

    def end(self) -> Certain:
        return self._scan(is_last=True)

    def _scan(self, *, is_last: bool) -> Certain:
        if self._stage is _Stage.BEFORE_REASONING and (is_last or not self._may_yet_open):
            self._open_reasoning()
        reasoning, thought = self._take_reasoning(is_last=is_last) if self.is_reasoning else ("", _NOTHING)
        if self._stage is _Stage.BEFORE_OPENING_MARK:
            self._skip_opening_mark(is_last=is_last)
        if self._stage is _Stage.BEFORE_TEXT:
            self._begin_text_or_calls(is_last=is_last)
        text = self._take_text(is_last=is_last) if self._stage is _Stage.TEXT else ""
        if self._stage is _Stage.CALLS:
            return Certain(text, reasoning, self._take_calls(is_last=is_last))
        if self._may_all_be_text:
            self.is_stopped |= self._holds_any(self._held[self._unstoppable :], self._words)
        return Certain(text, reasoning, thought_calls=thought)

    @property
    def _may_yet_open(self) -> bool:
        begun = self._held.text.lstrip()
        marks = (*self._first_openings, _PREAMBLE) if self._form and self._form.has_channels else ()
        return may_yet_open(begun) or any(mark.startswith(begun) and mark != begun for mark in marks)

    @property
    def _may_all_be_text(self) -> bool:
        """What is held could still become a mark, but a stop word in it counts already."""
        if self._stage is _Stage.BEFORE_REASONING:
            return not opening_of(self._held.text)
        return self._stage in (_Stage.BEFORE_OPENING_MARK, _Stage.BEFORE_TEXT)

    @property
    def _unstoppable(self) -> int:
        """How many of the characters that are held came within `min_tokens`."""
        return max(0, len(self._held) - self._stoppable)

    def _holds_any(self, text: MarkedText, words: Sequence[str]) -> bool:
        return any(word in each for each in (text.text, self._shown + text.users_text) for word in words)

    def _open_reasoning(self) -> None:
        if self._held.text.lstrip().startswith(self._first_openings):
            self._stage = _Stage.CALLS
            return
        if not (opening := opening_of(self._held.text)):
            self._stage = _Stage.BEFORE_OPENING_MARK
            return
        self._stage, self._reasoning_closings = _Stage.REASONING, MARKS[opening]
        if self._form and self._form.has_channels:
            self._reasoning_closings += (NEW_MESSAGE + _PREAMBLE, _PREAMBLE)
        self._reasoning_marks = frozenset(mark[0] for mark in self._reasoning_closings + self._call_openings)
        self._held = _without_leading_space(self._held)
        if not self._held.text.startswith(self._reasoning_closings):  # gpt-oss may begin with its reply's channel.
            self._held = self._held[len(opening) :]

    def _take_reasoning(self, *, is_last: bool) -> tuple[str, MarkedText]:
        """With the part of it that comes from a call on."""
        held, closings = self._held, self._reasoning_closings
        call = 0 if self._thinks_of_calls else start_of_first(held.text, self._call_openings)
        end = start_of_first(held.text, closings)
        if call < end and self._form and self._form.has_channels:
            self._held, self._stage = held[call:], _Stage.CALLS
            return held[:call].users_text, _NOTHING
        if end < len(held):
            closing = next(each for each in closings if held.text.startswith(each, end))
            self._held, self._stage, self._skips_space = held[end + len(closing) :], _Stage.BEFORE_OPENING_MARK, True
            return held[:end].users_text, _NOTHING
        self._thinks_of_calls |= call < len(held)
        marks = closings if self._thinks_of_calls else closings + self._call_openings
        self._held = held[(end := end if is_last else _start_of_unfinished(held.text, marks)) :]
        return held[: min(call, end)].users_text, held[call:end]

    def _skip_opening_mark(self, *, is_last: bool) -> None:
        begun, mark = _without_leading_space(self._held), self._opening_mark
        if self._skips_space:
            self._held = begun
        if mark and begun.text.startswith(mark):
            self._held, self._stage, self._skips_space = begun[len(mark) :], _Stage.BEFORE_TEXT, True
        elif is_last or not mark.startswith(begun.text):
            self._stage = _Stage.BEFORE_TEXT

    def _begin_text_or_calls(self, *, is_last: bool) -> None:
        begun = _without_leading_space(self._held)
        if self._skips_space:
            self._held = begun
        openings = self._first_openings
        if begun.text.startswith(openings):
            self._stage = _Stage.CALLS
        elif is_last or (begun and not any(opening.startswith(begun.text) for opening in openings)):
            self._stage = _Stage.TEXT

    def _take_text(self, *, is_last: bool) -> str:
        held, words = self._held, self._words
        end = start_of_first(held.text, self._call_openings)
        start = min(self._unstoppable, end)
        if self._holds_any(text := held[start:end], words):
            shown = self._shown + text[: start_of_first(text.text, words)].users_text
            self._stage, self.is_stopped = _Stage.ENDED, True
            return held[:start].users_text + shown[: start_of_first(shown, words)]
        if is_last or end < len(held):
            rest, self._shown, self._held = self._shown + held[:end].users_text, "", held[end:]
            self._stage = _Stage.CALLS if self._held else _Stage.ENDED
            return rest
        start = min(start, end := _start_of_unfinished(held.text, self._call_openings))
        end = start + _start_of_unfinished(held.text[start:end], words)
        shown = self._shown + held[start:end].users_text
        self._held, self._shown = held[end:], shown[(certain := _start_of_unfinished(shown, words)) :]
        return held[:start].users_text + shown[:certain]

    def _take_calls(self, *, is_last: bool) -> MarkedText:
        held, closings = self._held, self._closings
        self.is_stopped |= self._holds_any(held, closings)
        if (end := start_of_first(held.text, closings)) < len(held) or is_last:
            self._held, self._stage = _NOTHING, _Stage.ENDED
            return held[:end]
        shown = self._shown + held[: (end := _start_of_unfinished(held.text, closings))].users_text
        self._held, self._shown = held[end:], shown[_start_of_unfinished(shown, closings) :]
        return held[:end]
