"""Shortens a chat until its prompt fits a window of tokens. Texts are cut, and templates never are."""

import sys
from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import accumulate, takewhile
from typing import NamedTuple, Protocol, Self

from slipway.chat.messages import Chat, Message
from slipway.chat.prompts.pieces import MarkedText
from slipway.core.errors import Code, SlipwayError

# Tokenizes a text, and returns the position of each token's first character.
TokenStarts = Callable[[MarkedText], Sequence[int]]
# Bounds the text that is tokenized. No vocabulary averages so many characters a token.
_MAX_CHARS_PER_TOKEN = 64


class Draft(NamedTuple):
    memory: str | None
    """The system message that begins the chat. None leaves its template out too."""
    messages: Sequence[Message]
    """The scene, then each turn."""
    chat: Chat
    """For its names, tools and options. Its own messages are not shortened."""

    @classmethod
    def of(cls, chat: Chat) -> Self:
        messages = list(chat.messages)
        memory = messages.pop(0).text if messages and messages[0].role == "system" else ""
        if not (messages and messages[0].role == "scene"):
            messages.insert(0, Message("scene", ""))
        return cls(memory, messages, chat)


class Format(Protocol):
    """Five templates, or a model's own. It may stop rendering once it has more than `max_chars` characters."""

    by_message: bool
    """Whether old messages are only dropped whole."""

    def adapt(self, chat: Chat) -> Chat:
        """Rewrites what this format has no place for. The other methods take only what comes from here."""

    def render(self, draft: Draft, max_chars: int = sys.maxsize) -> MarkedText:
        """The prompt, up to where the model continues."""

    def render_memory(self, draft: Draft, max_chars: int) -> MarkedText:
        """The part that counts against the memory's half of the window."""

    def render_with_reply(self, draft: Draft, reply: str) -> MarkedText:
        """What a reward model reads."""


class PromptTooLongError(SlipwayError):
    def __init__(self, message: str, remedy: str) -> None:
        super().__init__(Code.INVALID_SUBMISSION, message, remedy, field="generation_params.max_input_tokens")


def render_whole(instance: Chat | str, form: Format, window: int) -> MarkedText | None:
    """The prompt with nothing left out. None if it is plainly longer than the window."""
    max_chars = window * _MAX_CHARS_PER_TOKEN
    if isinstance(instance, str):
        text = MarkedText.from_template(instance)
    elif sum(message.role in ("user", "assistant", "tool") for message in instance.messages) > window:
        return None
    else:
        text = form.render(Draft.of(form.adapt(instance)), max_chars)
    return text if len(text) <= max_chars else None


def fit_finished_prompt(text: str, starts: TokenStarts, window: int) -> MarkedText:
    """Its caller has applied a template already, so its control tokens count. It loses its start."""
    prompt = MarkedText.from_template(text[max(0, len(text) - window * _MAX_CHARS_PER_TOKEN) :])
    while prompt and (over := len(positions := starts(prompt)) - window) > 0:
        prompt = prompt[max(positions[over], 1) :] if over < len(positions) else MarkedText()
    return prompt


def fit_draft(chat: Chat, form: Format, starts: TokenStarts, window: int) -> Draft:
    """Keeps the start of the memory, up to half the window, and as much of the messages' end as there is room for.

    Tokens merge and split where texts meet, so each try is rendered and counted whole. If not even the templates fit,
    the result is an empty draft, whose prompt may still be too long.
    """
    return _Fitting(form, starts, window).fit(Draft.of(form.adapt(chat)))


class _Fitting:
    def __init__(self, form: Format, starts: TokenStarts, window: int) -> None:
        self._form, self._starts, self._window = form, starts, window
        self._max_chars = window * _MAX_CHARS_PER_TOKEN

    def fit(self, whole: Draft) -> Draft:
        sizes = accumulate(len(message.text) for message in reversed(whole.messages))
        most = min(sum(1 for _ in takewhile(lambda size: size <= self._max_chars, sizes)), self._window + 1)
        if most == len(whole.messages) and len(whole.memory or "") <= self._max_chars and self._fits(whole):
            return whole
        whole = whole._replace(memory=self._memory_for(whole))
        kept = _most(most, lambda count: self._fits(_last(whole, count)))
        if kept == len(whole.messages) or (kept and self._form.by_message):
            return _last(whole, kept)
        longer = _last(whole, kept + 1)
        tails = self._tails(text := longer.messages[0].text)
        tokens = _most(len(tails), lambda count: self._fits(_with_first(longer, text[tails[count - 1] :])))
        return _with_first(longer, text[tails[tokens - 1] :]) if tokens else _last(whole, kept)

    def _memory_for(self, whole: Draft) -> str | None:
        """It also leaves room for the end of the last message, up to a quarter of the window."""
        last, memory = _last(whole, 1), (whole.memory or "")[: self._max_chars]
        tails = self._tails(text := last.messages[0].text)[: max(1, self._window // 4)]
        least = _with_first(last, text[min(tails, default=0) :])

        def is_allowed(length: int) -> bool:
            draft = least._replace(memory=memory[:length])
            part = self._form.render_memory(draft, self._max_chars)
            return self._is_within(part, self._window // 2) and self._fits(draft)

        if is_allowed(len(memory)):
            return memory
        ends = [0, *self._starts(MarkedText.from_user(memory))[1 : self._window // 2 + 1]]
        allowed = _most(len(ends), lambda count: is_allowed(ends[count - 1]))
        return memory[: ends[allowed - 1]] if allowed else None

    def _tails(self, text: str) -> list[int]:
        """Where the text's last token begins, and the one before, and so on."""
        skipped = max(0, len(text) - self._max_chars)
        positions = self._starts(MarkedText.from_user(text[skipped:]))[-self._window :]
        return [skipped + position for position in reversed(positions) if skipped + position < len(text)]

    def _fits(self, draft: Draft) -> bool:
        return self._is_within(self._form.render(draft, self._max_chars), self._window)

    def _is_within(self, text: MarkedText, tokens: int) -> bool:
        return len(text) <= self._max_chars and len(self._starts(text)) <= tokens


def _most(limit: int, holds: Callable[[int], bool]) -> int:
    """A count up to `limit` that holds while the next does not, or 0."""
    return bisect_left(range(1, limit + 1), True, key=lambda count: not holds(count))


def _last(draft: Draft, count: int) -> Draft:
    return draft._replace(messages=draft.messages[len(draft.messages) - count :])


def _with_first(draft: Draft, text: str) -> Draft:
    """A message that is cut loses its images."""
    return draft._replace(messages=[draft.messages[0]._replace(text=text, parts=()), *draft.messages[1:]])
