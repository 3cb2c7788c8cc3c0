"""Where a reply ends."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from slipway.chat.prompts.pieces import MarkedText

Find = Callable[[str, str], int]
"""Where in a text a word begins, or -1."""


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
