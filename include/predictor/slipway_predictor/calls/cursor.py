"""A place in a text that is still being written. Parsers over it are generators, which yield when they need more."""

from collections.abc import Callable, Generator
from functools import cache
from typing import Any, TypeVar

import regex

_Result = TypeVar("_Result")
Reading = Generator[None, None, _Result]
Write = Callable[[str], None]
_compiled = cache(regex.compile)  # Patterns come from the forms, and never from a request.


class NotACallError(Exception):
    pass


class Cursor:
    """It forgets what has been read, so a token costs the same however long the call is."""

    def __init__(self, whole: str | None = None) -> None:
        self._unread, self._place, self._forgotten = whole or "", 0, 0
        self.has_ended = whole is not None

    @property
    def place(self) -> int:
        """In the whole text."""
        return self._forgotten + self._place

    def add(self, text: str) -> None:
        self._unread, self._place, self._forgotten = self._unread[self._place :] + text, 0, self.place

    def peek(self, pattern: str) -> Reading[Any]:
        """The match that begins here, or None, once more text cannot change that."""
        while not self._is_final(found := self._find("match", pattern)):
            yield
        return found

    def take(self, pattern: str) -> Reading[Any]:
        if found := (yield from self.peek(pattern)):
            self._place = found.end()
        return found

    def expect(self, pattern: str) -> Reading[Any]:
        if not (found := (yield from self.take(pattern))):
            raise NotACallError
        return found

    def until(self, pattern: str, write: Write) -> Reading[Any]:
        """Writes the text before the next match as it comes, and stops in front of that match."""
        while True:
            found = self._find("search", pattern)
            end = found.start() if found else len(self._unread)
            write(self._unread[self._place : end])
            self._place = end
            if self.has_ended or (found and self._is_final(found)):
                return found
            yield

    def through(self, pattern: str, write: Write) -> Reading[Any]:
        """As `until`, but there must be a match, and it is taken too."""
        if not (found := (yield from self.until(pattern, write))):
            raise NotACallError
        self._place = found.end()
        return found

    def _find(self, how: str, pattern: str) -> Any:
        return getattr(_compiled(pattern), how)(self._unread, self._place, partial=not self.has_ended)

    def _is_final(self, found: Any) -> bool:
        return self.has_ended or not found or not (found.partial or found.end() == len(self._unread))
