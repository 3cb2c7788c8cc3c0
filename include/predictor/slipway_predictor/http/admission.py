"""Bounds the work that is open at once."""

from collections.abc import Iterator
from contextlib import contextmanager

from slipway_predictor.http.bodies import RefusalError


class Admission:
    """Each pass over a prompt takes a place, and so does a body while it is parsed. Only the event loop may use it."""

    def __init__(self, places: int) -> None:
        self.taken, self._places = 0, places

    @contextmanager
    def taking(self, count: int) -> Iterator[None]:
        """A batch that is larger than the whole queue gets in when nothing else is open."""
        if self.taken and self.taken + count > self._places:
            remedy = "Try again shortly." if count == 1 else "Try again shortly, or send fewer instances."
            raise RefusalError(429, f"The queue is full. {remedy}", code="rate_limit_exceeded")
        self.taken += count
        try:
            yield
        finally:
            self.taken -= count
