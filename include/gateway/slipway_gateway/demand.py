"""When each service that may sleep was last used, and which are waited for, at this pod and at the others."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

_NEWS_HOLDS_S = 1


class Demand:
    def __init__(self) -> None:
        self.held, self._open = Counter[str](), Counter[str]()
        self._used_at: dict[str, float] = {}
        self._wanted_until: dict[str, float] = {}
        self._unshared: set[str] = set()

    @contextmanager
    def using(self, service: str) -> Iterator[None]:
        self._open[service] += 1
        try:
            yield
        finally:
            self._open -= Counter([service])
            self._used_at[service] = time.monotonic()
            self._unshared.add(service)

    @contextmanager
    def waiting_for(self, service: str) -> Iterator[None]:
        self.held[service] += 1
        try:
            yield
        finally:
            self.held -= Counter([service])

    def idle_s(self, service: str) -> float:
        """One that has not been heard of counts as just used."""
        return 0 if service in self._open else time.monotonic() - self._used_at.setdefault(service, time.monotonic())

    def is_wanted(self, service: str) -> bool:
        return service in self.held or time.monotonic() < self._wanted_until.get(service, 0)

    def news(self) -> tuple[set[str], set[str]]:
        """Those that were used here since the last call, and those that are waited for."""
        used, self._unshared = self._unshared | self._open.keys(), set()
        return used, set(self.held)

    def learn(self, used: Iterable[str], wanted: Iterable[str] = ()) -> None:
        self._used_at |= dict.fromkeys(used, time.monotonic())
        self._wanted_until |= dict.fromkeys(wanted, time.monotonic() + _NEWS_HOLDS_S)
