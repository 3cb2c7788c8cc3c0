"""One candidate as the model writes it: its reasoning, text and calls, and how much of that can be sent already."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

from slipway.chat.prompts.pieces import MarkedText
from slipway.chat.reasoning import find_reasoning, left_open, may_yet_open, spelt_marks
from slipway.chat.tools import ToolCall
from slipway_modeling.tokens import Tokens
from slipway_predictor.asking import Delta, TokenLogprob
from slipway_predictor.calls.forms import Form
from slipway_predictor.calls.parsing import CallReader
from slipway_predictor.engines.engine import Scored
from slipway_predictor.replies.decoding import Decoding
from slipway_predictor.replies.logprobs import spelt
from slipway_predictor.replies.stopping import Stops, end_of, holds_any, shown_before, start_of_unfinished

_REASONING_CLOSINGS = [closing for _, closing in spelt_marks()]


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
