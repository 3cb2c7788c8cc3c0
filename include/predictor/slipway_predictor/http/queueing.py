"""Who may wait for the engine, and in which order they get it. Only the event loop may use any of this."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from operator import attrgetter

from slipway.core.errors import RefusalError

_FIRST_GUESS_S = 2
"""How long a job is taken to hold its place, until some have ended."""
_NEWEST_WEIGHT = 0.2
_LEAST_BACKLOG_S = 5
"""A burst begins all at once, so a shorter wait says nothing about the engine's pace."""


def too_busy(message: str) -> RefusalError:
    return RefusalError(429, message, openai_code="rate_limit_exceeded")


class Admission:
    """Bounds what one submission's open requests hold in memory, however short their wait would be."""

    def __init__(self, places: int) -> None:
        self._held, self._places = Counter[Hashable](), places

    @property
    def taken(self) -> int:
        return self._held.total()

    @contextmanager
    def taking(self, count: int, caller: Hashable) -> Iterator[None]:
        """A batch that is larger than the whole queue gets in when nothing else is open.

        When others have filled the queue, a caller still gets its share, for which the queue may double in size.
        """
        if (taken := self.taken) and taken + count > self._places and not self._is_owed(count, caller):
            remedy = "Try again shortly." if count == 1 else "Try again shortly, or send fewer instances or less text."
            raise too_busy(f"The queue is full. {remedy}")
        self._held[caller] += count
        try:
            yield
        finally:
            self._held[caller] -= count
            if not self._held[caller]:
                del self._held[caller]

    def _is_owed(self, count: int, caller: Hashable) -> bool:
        share = max(1, self._places // len(self._held.keys() | {caller}))
        within_shares = sum(min(held, self._places) for held in self._held.values()) + count <= 2 * self._places
        return self._held[caller] + count <= share and within_shares


@dataclass(eq=False, slots=True)
class Turn:
    """One job's way: it joins the queue, enters the engine, begins with its first token, and leaves."""

    caller: Hashable
    number: int
    """The lowest goes first, here and in the engine's own queue."""
    joined_at: float
    begun_before: int
    """How many jobs had begun when it joined."""
    has_entered: asyncio.Event = field(default_factory=asyncio.Event)
    entered_at: float = 0
    has_begun: bool = False


class Turns:
    """Fair queueing. A caller's jobs are numbered on from the last that began, so one's backlog delays no other."""

    def __init__(self, at_once: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._at_once, self._clock = at_once, clock
        self._open = Counter[Hashable]()
        self._outside: list[Turn] = []
        self._not_begun: dict[Hashable, dict[Turn, None]] = {}
        """By caller, oldest first. They are outside the engine, or wait inside it."""
        self._last_number = self._ever_begun = self.inside = self.running = 0
        self._job_s: float = _FIRST_GUESS_S

    @property
    def open(self) -> int:
        return self.inside + len(self._outside)

    def open_for(self, caller: Hashable) -> int:
        return self._open[caller]

    def wait_s(self, caller: Hashable) -> float:
        """An estimate of how long this caller's next job would wait for others."""
        own = len(self._not_begun.get(caller, ()))
        if not (ahead := sum(min(len(turns), own + 1) for turns in self._not_begun.values())):
            return 0 if self.inside < self._at_once else self._job_s / self._at_once
        for_a_place = max(0, ahead + 1 + self.running - self._at_once) * self._job_s / self._at_once
        # The engine may have room for far fewer than it is given. Only its pace shows that.
        oldest = min((next(iter(turns)) for turns in self._not_begun.values()), key=attrgetter("joined_at"))
        if (waited_s := self._clock() - oldest.joined_at) < _LEAST_BACKLOG_S:
            return for_a_place
        return max(for_a_place, ahead * waited_s / (self._ever_begun - oldest.begun_before + 1))

    def join(self, caller: Hashable) -> Turn:
        own = self._not_begun.setdefault(caller, {})
        after = max(self._last_number, next(reversed(own)).number if own else 0)
        own[turn := Turn(caller, after + 1, self._clock(), self._ever_begun)] = None
        self._open[caller] += 1
        if self.inside < self._at_once:
            self._let_in(turn)
        else:
            self._outside.append(turn)
        return turn

    def begin(self, turn: Turn) -> None:
        self._stop_waiting(turn)
        turn.has_begun, self._last_number = True, max(self._last_number, turn.number)
        self._ever_begun += 1
        self.running += 1

    def leave(self, turn: Turn) -> float:
        """Returns the seconds for which it was in the engine."""
        self._open -= Counter([turn.caller])
        if turn.has_begun:
            self.running -= 1
        else:
            self._stop_waiting(turn)
        if not turn.has_entered.is_set():
            self._outside.remove(turn)
            return 0
        self.inside -= 1
        self._job_s += _NEWEST_WEIGHT * ((seconds := self._clock() - turn.entered_at) - self._job_s)
        if self._outside:
            self._outside.remove(following := min(self._outside, key=attrgetter("number")))
            self._let_in(following)
        return seconds

    def _let_in(self, turn: Turn) -> None:
        self.inside += 1
        turn.entered_at = self._clock()
        turn.has_entered.set()

    def _stop_waiting(self, turn: Turn) -> None:
        del (own := self._not_begun[turn.caller])[turn]
        if not own:
            del self._not_begun[turn.caller]
