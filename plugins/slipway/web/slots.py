"""Bounds how many slow requests may be open at once."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from slipway.web.problems import BusyError


class Slots:
    """For the event loop only, so it needs no lock."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._open: Counter[str] = Counter()

    @contextmanager
    def take(self, key: str, most: int) -> Iterator[None]:
        """One key may take half of the slots, so that one that hangs does not block the others."""
        if 2 * self._open[key] >= most:
            raise BusyError(f"{self._open[key]} {self._what} are already waiting for {key}.")
        if self._open.total() >= most:
            raise BusyError(f"{most} {self._what} are already waiting.")
        self._open[key] += 1
        try:
            yield
        finally:
            self._open[key] -= 1
            if not self._open[key]:
                del self._open[key]
