"""A reply as it is written, a token at a time: its text, its log-probabilities and where it ends."""

import copy
import math
from collections.abc import Callable, Collection
from functools import cached_property
from typing import NamedTuple

from slipway.chat.messages import ToolCall
from slipway.chat.prompts.pieces import MarkedText
from slipway.chat.reasoning import left_open
from slipway_modeling.tokens import Tokens
from slipway_predictor.reply_scanner import Certain, ReplyScanner, start_of_first
from slipway_predictor.requests import Delta, Scored, TokenLogprob
from slipway_predictor.tool_calls import CallReader

_IMPOSSIBLE = -9999.0  # What OpenAI and vLLM give for minus infinity, which JSON lacks.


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
        calls: CallReader | None,
        on_delta: Callable[[Delta], None] | None,
    ) -> None:
        """`on_delta` gets each part as soon as it is certain. Calls are not, until the reply has ended.

        `continuing`: it goes on from a prompt's last word, so a space at its start is kept.
        """
        self._tokens, self._stops, self._calls, self._on_delta = tokens, stops, calls, on_delta
        self._scanner = ReplyScanner(left_open(prompt), opening_mark, stops.words, stops.closings, calls and calls.form)
        self._continuing, self._unsettled = continuing, ""
        """Text that a later token may change: half of a character, or a run of byte tokens."""
        self._unsettled_ids: list[int] = []
        self._text = _Written(trims_start=False, trims_end=calls is not None)
        self._reasoning = _Written(trims_start=True, trims_end=True)
        self._written_calls: list[MarkedText] = []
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
        if self._on_delta and not (self.is_stopped or more_follow):
            self._send(self._text.take_new(), self._reasoning.take_new(), self._on_delta)

    def send_rest(self, on_delta: Callable[[Delta], None]) -> None:
        said = self.said
        self._send(self._text.rest_of(said.text), self._reasoning.rest_of(said.reasoning or ""), on_delta)

    @cached_property
    def said(self) -> Said:
        """Once it has ended."""
        self._settle()
        self._keep(self._scanner.end())
        text, reasoning = str(self._text), str(self._reasoning).rstrip() if self._scanner.has_reasoning else None
        if not (self._calls and (rest := MarkedText.join(self._written_calls))):
            return Said(text, [], reasoning)
        rest = rest[: start_of_first(rest.text, self._stops.closings)]
        calls, after = self._calls.read(rest.text)
        if not calls:
            return Said(text + rest.users_text, [], reasoning)
        return Said(" ".join(filter(None, [text.rstrip(), after])), calls, reasoning)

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

    def _settle(self) -> None:
        if self._unsettled:
            self._keep(self._scanner.add(self._unsettled, is_special=False, may_stop=self._may_stop))
        self._unsettled, self._unsettled_ids, self._continuing = "", [], True

    def _keep(self, certain: Certain) -> None:
        if certain.text:
            self._text.add(certain.text)
        if certain.reasoning:
            self._reasoning.add(certain.reasoning)
        if certain.calls.text:
            self._written_calls.append(certain.calls)

    def _send(self, text: str, reasoning: str, on_delta: Callable[[Delta], None]) -> None:
        logprobs, self._sent_logprobs = self.logprobs[self._sent_logprobs :], len(self.logprobs)
        if text or reasoning or logprobs:
            on_delta(Delta(text, reasoning, logprobs))
