"""A reply as it is written, a token at a time: its text, its log-probabilities and where it ends."""

import copy
import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from slipway.chat.messages import ToolCall
from slipway.chat.prompts.pieces import MarkedText
from slipway.chat.reasoning import left_open
from slipway_modeling.tokens import Tokens
from slipway_predictor.calls.reader import Calling, CallReader
from slipway_predictor.reply_scanner import Certain, ReplyScanner, start_of_first
from slipway_predictor.requests import CallPiece, Delta, Scored, TokenLogprob

_IMPOSSIBLE = -9999.0  # What OpenAI and vLLM give for minus infinity, which JSON lacks.
_LONGEST_CHARACTER = 4  # In bytes.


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


class Said(NamedTuple):
    text: str
    """Up to the first stop word, and without special tokens."""
    calls: list[ToolCall]
    reasoning: str | None


class _Written:
    """The text or the reasoning so far, and how much of it a stream has had."""

    def __init__(self, *, trims_start: bool, trims_end: bool) -> None:
        self._trims_start, self._trims_end = trims_start, trims_end
        self._sent: list[str] = []
        self._unsent: list[str] = []

    def __str__(self) -> str:
        return "".join(self._sent + self._unsent)

    def add(self, text: str) -> None:
        if text := text.lstrip() if self._trims_start else text:
            self._trims_start = False
            self._unsent.append(text)

    def take_new(self) -> str:
        """White space that may be trimmed is sent only once something follows it."""
        if not self._unsent or (self._trims_end and self._unsent[-1].isspace()):
            return ""
        unsent = "".join(self._unsent)
        self._sent.append(new := unsent.rstrip() if self._trims_end else unsent)
        self._unsent = [unsent[len(new) :]] if len(new) < len(unsent) else []
        return new

    def rest_of(self, whole: str) -> str:
        return whole[sum(map(len, self._sent)) :]


class Reply:
    def __init__(
        self,
        tokens: Tokens,
        prompt: str,
        stops: Stops,
        *,
        opening_mark: str,
        continuing: bool,
        calls: Calling | None,
        on_delta: Callable[[Delta], None] | None,
        only_if_calling: bool = False,
    ) -> None:
        """`on_delta` gets each part as soon as it is certain. With `only_if_calling`, it waits for a call.

        `continuing`: it goes on from a prompt's last word, so a space at its start is kept.
        """
        self._tokens, self._stops, self._on_delta = tokens, stops, on_delta
        self._reader, self._only_if_calling = CallReader(calls) if calls else None, only_if_calling
        self._scanner = ReplyScanner(left_open(prompt), opening_mark, stops.words, stops.closings, calls and calls.form)
        self._continuing, self._unsettled = continuing, ""
        """Text that a later token may change: half of a character, or a run of byte tokens."""
        self._unsettled_ids: list[int] = []
        self._text = _Written(trims_start=False, trims_end=calls is not None)
        self._reasoning = _Written(trims_start=True, trims_end=True)
        self._written_calls: list[MarkedText] = []
        self._thought_calls: list[MarkedText] = []
        self._said: Said | None = None
        self._sent_logprobs = 0
        self.logprobs: list[TokenLogprob] = []
        self.length = self.reasoning_length = 0
        """In tokens. The first includes the second."""
        self.is_stopped = False

    def add(self, token: int, scored: Scored | None = None, *, more_follow: bool = False) -> None:
        """Tokens that have come together are sent together."""
        self.length += 1
        self.is_stopped = token in self._stops.end_ids
        if scored:
            self.logprobs.append(spelt(self._tokens, token, scored, is_end=self.is_stopped))
        if self.is_stopped:
            return
        self._decode(token)
        scanner = self._scanner
        if self._unsettled:  # A stop word may be a byte token, as a line end often is.
            (scanner := copy.copy(scanner)).add(self._unsettled, is_special=False, may_stop=self._may_stop)
        if scanner.has_only_reasoning:
            self.reasoning_length = self.length
        self.is_stopped = scanner.is_stopped
        if (
            self._on_delta
            and not (self.is_stopped or more_follow)
            and (not self._only_if_calling or self.has_begun_call)
        ):
            calls = self._reader.take_new() if self._reader else ()
            self._send(self._text.take_new(), self._reasoning.take_new(), calls, self._on_delta)

    def send_rest(self, on_delta: Callable[[Delta], None]) -> None:
        said = self.said
        text, reasoning = self._text.rest_of(said.text), self._reasoning.rest_of(said.reasoning or "")
        calls = self._reader.take_new(said.calls) if self._reader else []
        if calls and not calls[0].is_first:  # The call that is open ends before any text follows it.
            self._send("", "", calls, on_delta)
            calls = []
        self._send(text, reasoning, calls, on_delta)

    @property
    def has_begun_call(self) -> bool:
        return bool(self._reader and self._reader.has_begun)

    @property
    def said(self) -> Said:
        """Once it has ended."""
        self._said = self._said or self._end()
        return self._said

    def refuse_calls(self) -> None:
        """They become text."""
        text = str(self._text) + MarkedText.join(self._written_calls).users_text
        self._said = self.said._replace(text=text, calls=[])

    def _end(self) -> Said:
        self._keep_whole_characters()
        self._settle()
        self._keep(self._scanner.end())
        text, calls = str(self._text), list[ToolCall]()
        if self._reader and self._thought_calls:
            thought = MarkedText.join(self._thought_calls)
            self._reader.add((thought := thought[: start_of_first(thought.text, self._stops.closings)]).text)
            # A reply that was cut off might have gone on thinking.
            if self.is_stopped and (read := self._reader.end(is_cut_off=False)).broken_from is None:
                text, calls, self._written_calls = read.prose, read.calls, [thought]
            else:
                self._keep_thought_calls_as_reasoning()
        elif self._reader and self._written_calls:
            calls, prose, broken_from = self._reader.end(is_cut_off=not self.is_stopped)
            broken = "" if broken_from is None else MarkedText.join(self._written_calls)[broken_from:].users_text
            text = " ".join(filter(None, [text.rstrip(), prose, broken.strip()])) if calls else text + broken
        return Said(text, calls, str(self._reasoning).rstrip() if self._scanner.has_reasoning else None)

    @property
    def _may_stop(self) -> bool:
        return self.length > self._stops.min_tokens

    def _decode(self, token: int) -> None:
        """Special tokens are told from text that only spells one."""
        if special := self._tokens.special_by_id.get(token):
            self._settle()
            self._keep(self._scanner.add(special, is_special=True, may_stop=self._may_stop))
            return
        self._unsettled_ids.append(token)
        self._unsettled = self._tokens.decode(self._unsettled_ids, continuing=self._continuing)
        if not (self._unsettled.endswith("\ufffd") or self._tokens.continues_bytes(token)):
            self._settle()

    def _keep_whole_characters(self) -> None:
        """A run of byte tokens that is cut inside a character would otherwise lose all of its characters."""
        ids = self._unsettled_ids
        for cut in range(1, min(_LONGEST_CHARACTER, len(ids)) if self._unsettled.endswith("\ufffd") else 0):
            if "\ufffd" not in (whole := self._tokens.decode(ids[:-cut], continuing=self._continuing)):
                if not self._unsettled.startswith(whole):
                    self._unsettled = whole + "\ufffd"
                return

    def _settle(self) -> None:
        if self._unsettled:
            self._keep(self._scanner.add(self._unsettled, is_special=False, may_stop=self._may_stop))
        self._unsettled, self._unsettled_ids, self._continuing = "", [], True

    def _keep(self, certain: Certain) -> None:
        if certain.thought_calls.text:
            self._thought_calls.append(certain.thought_calls)
        elif self._thought_calls and not self._scanner.is_reasoning:
            self._keep_thought_calls_as_reasoning()
        if certain.text:
            self._text.add(certain.text)
        if certain.reasoning:
            self._reasoning.add(certain.reasoning)
        if certain.calls.text and self._reader:
            self._written_calls.append(certain.calls)
            self._reader.add(certain.calls.text)

    def _keep_thought_calls_as_reasoning(self) -> None:
        self._reasoning.add(MarkedText.join(self._thought_calls).users_text)
        self._thought_calls = []

    def _send(self, text: str, reasoning: str, calls: Sequence[CallPiece], on_delta: Callable[[Delta], None]) -> None:
        logprobs, self._sent_logprobs = self.logprobs[self._sent_logprobs :], len(self.logprobs)
        if text or reasoning or logprobs or calls:
            on_delta(Delta(text, reasoning, logprobs, calls))
