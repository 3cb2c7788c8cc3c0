"""One candidate as the model writes it: its reasoning, its reply, and how much of that can be sent already."""

from collections.abc import Callable, Sequence

from slipway.chat.prompts.pieces import MarkedText
from slipway.chat.reasoning import find_reasoning, left_open, may_yet_open
from slipway_modeling.tokens import Tokens
from slipway_predictor.replies.decoding import Decoding


class Reply:
    """Stop words count only in the reply. A line end among them would otherwise end all reasoning at once."""

    def __init__(
        self,
        tokens: Tokens,
        prompt: str,
        stop_words: Sequence[str],
        *,
        opening_mark: str,
        continuing: bool,
        on_text: Callable[[str], None] | None,
    ) -> None:
        """`on_text` gets each part of the reply as soon as it is certain."""
        self._end_ids, self._stop_words, self._opening_mark = tokens.end_ids, stop_words, opening_mark
        self._decoding = Decoding(tokens, continuing=continuing)
        self._left_open = MarkedText.from_template(left_open(prompt))
        self._on_text, self._sent = on_text, 0
        self.length = 0
        """In tokens, with the reasoning."""
        self.is_stopped = False

    def add(self, token: int) -> None:
        self.length += 1
        if token in self._end_ids:
            self.is_stopped = True
            return
        self._decoding.add(token)
        reply = self._reply_in(self._decoding.written)
        self.is_stopped = any(word in text for text in (reply.text, reply.users_text) for word in self._stop_words)
        if self._on_text and not self.is_stopped:
            self._send(self._certain(), self._on_text)

    def send_rest(self, on_text: Callable[[str], None]) -> None:
        self._send(self.text, on_text)

    @property
    def text(self) -> str:
        """Up to the first stop word, and without special tokens."""
        return self._cut(self._reply_in(self._decoding.written), lambda word, text: text.find(word))

    @property
    def reasoning(self) -> str | None:
        written = self._left_open + self._decoding.written
        span, _ = find_reasoning(written.text)
        return None if span is None else written[span].users_text.strip()

    def _reply_in(self, written: MarkedText) -> MarkedText:
        written = self._left_open + written
        reply = written[find_reasoning(written.text)[1] :]
        if self._opening_mark and (text := reply.text.lstrip()).startswith(self._opening_mark):
            return reply[len(reply) - len(text.removeprefix(self._opening_mark).lstrip()) :]
        return reply

    def _certain(self) -> str:
        """Without what may yet become the start of reasoning, the opening mark or a stop word."""
        reply = self._reply_in(settled := self._decoding.settled)
        if may_yet_open(self._left_open.text + settled.text) or self._opening_mark.startswith(reply.text.lstrip()):
            return ""
        return self._cut(reply, _start_of_unfinished)

    def _cut(self, reply: MarkedText, find: Callable[[str, str], int]) -> str:
        """A stop word may hold a special token, or may only appear once those are left out."""

        def end_of(text: str) -> int:
            return min((place for word in self._stop_words if (place := find(word, text)) >= 0), default=len(text))

        shown = reply[: end_of(reply.text)].users_text
        return shown[: end_of(shown)]

    def _send(self, text: str, on_text: Callable[[str], None]) -> None:
        if len(text) > self._sent:
            on_text(text[self._sent :])
            self._sent = len(text)


def _start_of_unfinished(word: str, text: str) -> int:
    """Where the text's end begins to spell the word, or -1."""
    start = text.find(word[0], max(0, len(text) - len(word)))
    while start >= 0 and not word.startswith(text[start:]):
        start = text.find(word[0], start + 1)
    return start
