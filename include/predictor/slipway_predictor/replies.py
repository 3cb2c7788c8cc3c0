"""Reads what a model writes: its reasoning, its reply, and how much of that is certain while it is still writing."""

from collections.abc import Callable, Sequence

from slipway.core.reasoning import left_open, may_yet_open, split_reasoning
from slipway_predictor.tokens import Tokens, beginnings

_LONGEST_WORD = 256


class ReplyReader:
    """Stop words count only in the reply. The default one, a line end, would otherwise end all reasoning at once."""

    def __init__(self, tokens: Tokens, prompt: str, stop_words: Sequence[str]) -> None:
        self._tokens, self._opening, self._stop_words = tokens, left_open(prompt), stop_words
        self._stop_beginnings = beginnings(stop_words)

    def is_stopped(self, written: str) -> bool:
        _, reply = split_reasoning(self._opening + written)
        return any(word in reply for word in self._stop_words)

    def reasoning(self, written: str) -> str | None:
        reasoning, _ = split_reasoning(self._opening + written)
        return reasoning and self._tokens.finish(reasoning, ())

    def reply(self, written: str) -> str:
        return self._tokens.finish(split_reasoning(self._opening + written)[1], self._stop_words)

    def certain(self, written: str) -> str:
        """Without an end that may yet become a character, a stop word, a special token or the start of reasoning."""
        if self.is_stopped(written):
            return self.reply(written)
        if may_yet_open(written := self._opening + written.rstrip("\ufffd")):
            return ""
        _, reply = split_reasoning(written)
        for unfinished in (self._stop_beginnings, self._tokens.special_beginnings):
            places = range(max(0, len(reply) - _LONGEST_WORD), len(reply))
            reply = reply[: next((place for place in places if reply[place:] in unfinished), len(reply))]
        return self._tokens.finish(reply, ())


class ReplyStream:
    """Sends each part of a reply once."""

    def __init__(self, send: Callable[[str], None]) -> None:
        self._send, self._sent = send, ""

    def grow_to(self, reply: str) -> None:
        if len(reply) > len(self._sent) and reply.startswith(self._sent):
            self._send(reply[len(self._sent) :])
            self._sent = reply
