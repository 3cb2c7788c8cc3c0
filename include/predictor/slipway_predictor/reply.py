"""A reply as it is written, a token at a time: its text, its log-probabilities and where it ends."""

import math
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from typing import NamedTuple

from slipway.chat.messages import ToolCall
from slipway.chat.prompts.pieces import MarkedText
from slipway.chat.reasoning import find_reasoning, left_open, may_yet_open, spelt_marks
from slipway_modeling.tokens import Tokens
from slipway_predictor.requests import Delta, Scored, TokenLogprob
from slipway_predictor.tool_calls import CallReader, Form

_IMPOSSIBLE = -9999.0  # What OpenAI and vLLM give for minus infinity, which JSON lacks.
Find = Callable[[str, str], int]
"""Where in a text a word begins, or -1."""
_REASONING_CLOSINGS = [closing for _, closing in spelt_marks()]


class Decoding:
    """Special tokens are marked as a template's, so that they can be told from text that only spells one."""

    def __init__(self, tokens: Tokens, *, continuing: bool) -> None:
        """`continuing`: it goes on from a prompt's last word, so a space at its start is kept."""
        self._tokens, self._continuing = tokens, continuing
        self._unsettled_ids: list[int] = []
        self.settled = MarkedText()
        """No later token can change this."""
        self.written = MarkedText()
        """With an end that may still change: half of a character, or a run of byte tokens."""

    def add(self, token: int) -> None:
        if special := self._tokens.special_by_id.get(token):
            self.written += MarkedText.from_template(special)
            self._settle()
            return
        self._unsettled_ids.append(token)
        end = self._tokens.decode(self._unsettled_ids, continuing=self._continuing)
        self.written = self.settled + MarkedText.from_user(end)
        if not (end.endswith("\ufffd") or self._tokens.continues_bytes(token)):
            self._settle()

    def _settle(self) -> None:
        self.settled, self._unsettled_ids, self._continuing = self.written, [], True


def spelt(tokens: Tokens, token: int, scored: Scored | None, *, is_end: bool = False) -> TokenLogprob:
    """Alternatives that a grammar rules out are left out."""
    if scored is None:
        return TokenLogprob(tokens.bytes_of(token), None)
    top = [(tokens.bytes_of(other), logprob) for other, logprob in scored.top if logprob > _IMPOSSIBLE]
    logprob = scored.logprob if math.isfinite(scored.logprob) else _IMPOSSIBLE
    return TokenLogprob(tokens.bytes_of(token), logprob, top, is_end)


class Stops(NamedTuple):
    end_ids: Collection[int] = ()
    words: tuple[str, ...] = ()
    """They do not count inside calls of tools."""
    closings: tuple[str, ...] = ()
    """What the template ends a reply with."""
    min_tokens: int = 0


def start_of_whole(text: str, word: str) -> int:
    return text.find(word)


def start_of_unfinished(text: str, word: str) -> int:
    """Where the text's end begins to spell the word."""
    start = text.find(word[0], max(0, len(text) - len(word)))
    while start >= 0 and not word.startswith(text[start:]):
        start = text.find(word[0], start + 1)
    return start


def end_of(text: str, words: Sequence[str], find: Find = start_of_whole) -> int:
    return min((place for word in words if (place := find(text, word)) >= 0), default=len(text))


def shown_before(text: MarkedText, words: Sequence[str], find: Find = start_of_whole) -> str:
    """Without special tokens. A stop word may hold one, or may only appear once they are left out."""
    shown = text[: end_of(text.text, words, find)].users_text
    return shown[: end_of(shown, words, find)]


def holds_any(text: MarkedText, words: Sequence[str]) -> bool:
    return bool(words) and any(word in each for each in (text.text, text.users_text) for word in words)


class _Parts(NamedTuple):
    """Of what follows the reasoning."""

    least: MarkedText
    """Within `min_tokens`, where nothing stops it."""
    text: MarkedText
    calls: MarkedText
    """From the first call on."""


class Said(NamedTuple):
    text: str
    """Up to the first stop word, and without special tokens."""
    calls: list[ToolCall]


class Reply:
    """Stop words count only in the reply. A line end among them would otherwise end all reasoning at once."""

    def __init__(
        self,
        tokens: Tokens,
        prompt: str,
        stops: Stops,
        *,
        opening_mark: str,
        continuing: bool,
        calls: CallReader | None,
        on_delta: Callable[[Delta], None] | None,
    ) -> None:
        """`on_delta` gets each part as soon as it is certain. Calls are not, until the reply has ended."""
        self._tokens, self._stops, self._opening_mark, self._calls = tokens, stops, opening_mark, calls
        self._words, self._decoding = stops.words + stops.closings, Decoding(tokens, continuing=continuing)
        self._left_open, self._least_chars = MarkedText.from_template(left_open(prompt)), 0
        self._on_delta, self._sent = on_delta, (0, 0, 0)
        self.logprobs: list[TokenLogprob] = []
        self.length = self.reasoning_length = 0
        """In tokens. The first includes the second."""
        self.is_stopped = False

    def add(self, token: int, scored: Scored | None = None) -> None:
        self.length += 1
        self.is_stopped = token in self._stops.end_ids
        if scored:
            self.logprobs.append(spelt(self._tokens, token, scored, is_end=self.is_stopped))
        if self.is_stopped:
            return
        self._decoding.add(token)
        reply = self._reply_in(self._decoding.written)
        if not reply and self._reasoning_in(self._decoding.written) is not None:
            self.reasoning_length = self.length
        if self.length <= self._stops.min_tokens:
            self._least_chars = len(reply)
        _, text, calls = self._split(reply)
        self.is_stopped = holds_any(text, self._words) or holds_any(calls, self._stops.closings)
        if self._on_delta and not self.is_stopped:
            self._send(self._certain_text(), self._certain_reasoning(), self._on_delta)

    def send_rest(self, on_delta: Callable[[Delta], None]) -> None:
        self._send(self.said.text, self.reasoning or "", on_delta)

    @cached_property
    def said(self) -> Said:
        """Once it has ended."""
        least, text, rest = self._split(self._reply_in(self._decoding.written))
        before = least.users_text + shown_before(text, self._words)
        if not (self._calls and rest) or holds_any(text, self._words):
            return Said(before, [])
        rest = rest[: end_of(rest.text, self._stops.closings)]
        calls, after = self._calls.read(rest.text)
        if not calls:
            return Said(before + rest.users_text, [])
        return Said(" ".join(filter(None, [before.rstrip(), after])), calls)

    @property
    def reasoning(self) -> str | None:
        found = self._reasoning_in(self._decoding.written)
        return None if found is None else found.users_text.strip()

    def _reasoning_in(self, written: MarkedText) -> MarkedText | None:
        span, _ = find_reasoning((written := self._left_open + written).text)
        return None if span is None else written[span]

    def _reply_in(self, written: MarkedText) -> MarkedText:
        written = self._left_open + written
        reply = written[find_reasoning(written.text)[1] :]
        if self._opening_mark and (text := reply.text.lstrip()).startswith(self._opening_mark):
            return reply[len(reply) - len(text.removeprefix(self._opening_mark).lstrip()) :]
        return reply

    def _split(self, reply: MarkedText) -> _Parts:
        start = self._calls.form.start_in(reply.text) if self._calls else None
        end = len(reply) if start is None else start
        least = min(self._least_chars, end)
        return _Parts(reply[:least], reply[least:end], reply[end:])

    def _certain_text(self) -> str:
        """Without what may yet become the start of reasoning, the opening mark, a stop word or a call."""
        reply = self._reply_in(settled := self._decoding.settled)
        if may_yet_open(self._left_open.text + settled.text) or self._opening_mark.startswith(reply.text.lstrip()):
            return ""
        if self._calls:
            reply = reply[: _before_any_call(reply.text, self._calls.form)]
        least, text, _ = self._split(reply)
        certain = least.users_text + shown_before(text, self._words, start_of_unfinished)
        return certain.rstrip() if self._calls else certain

    def _certain_reasoning(self) -> str:
        found = self._reasoning_in(self._decoding.settled)
        return shown_before(found, _REASONING_CLOSINGS, start_of_unfinished).strip() if found else ""

    def _send(self, text: str, reasoning: str, on_delta: Callable[[Delta], None]) -> None:
        texts, reasonings, logprobs = self._sent
        if any(delta := Delta(text[texts:], reasoning[reasonings:], self.logprobs[logprobs:])):
            on_delta(delta)
            self._sent = texts + len(delta.text), reasonings + len(delta.reasoning), len(self.logprobs)


def _before_any_call(text: str, form: Form) -> int:
    """The end of what cannot become a call."""
    if (start := form.start_in(text)) is not None:
        return start
    if form.only_at_start:
        return 0 if any(opening.startswith(text.lstrip()) for opening in form.openings) else len(text)
    return end_of(text, form.openings, start_of_unfinished)
