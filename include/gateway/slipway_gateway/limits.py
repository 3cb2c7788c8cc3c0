"""What each limited key has spent in the last minute, at this pod and at the others."""

import uuid
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from slipway.serving.routing import Grant

WINDOW_S = 60
Window = dict[int, list[int]]
"""Requests and tokens, by the second."""


class Limits:
    def __init__(self) -> None:
        self.process = uuid.uuid4().hex
        self._spent: defaultdict[int, dict[str, Window]] = defaultdict(dict)
        """By key, and then by the process that admitted it."""
        self.unshared = Counter[int]()
        """By key, the requests that the other pods have not heard of."""
        self.changed: set[int] = set()

    def wait_s(self, grant: Grant, now: float, other_pods: int = 0) -> int:
        """How long until the key may send again, or 0.

        Each of `other_pods` is assumed to have admitted as many requests unheard as this one has.
        """
        seconds = sorted(item for window in self._windows(grant.id, now).values() for item in window.items())
        unheard = other_pods * min(self.unshared[grant.id], sum(spent[0] for _, spent in seconds))
        waits = [0]
        for place, (limit, extra) in enumerate(((grant.requests_per_minute, unheard), (grant.tokens_per_minute, 0))):
            left = sum(spent[place] for _, spent in seconds) + extra
            for second, spent in seconds if limit else ():
                if left >= (limit or 0):
                    waits.append(second + WINDOW_S + 1 - int(now))
                left -= spent[place]
        return max(waits)

    def spend(self, grant: Grant, now: float, *, requests: int = 0, tokens: int = 0) -> None:
        if grant.requests_per_minute or grant.tokens_per_minute:
            spent = self._spent[grant.id].setdefault(self.process, {}).setdefault(int(now), [0, 0])
            spent[0], spent[1] = spent[0] + requests, spent[1] + tokens
            self.unshared[grant.id] += requests
            self.changed.add(grant.id)

    def own(self, keys: Iterable[int] | None, now: float) -> dict[int, Window]:
        """Of those keys, or of all."""
        windows = {
            key: self._windows(key, now).get(self.process) for key in list(self._spent if keys is None else keys)
        }
        return {key: window for key, window in windows.items() if window}

    def learn(self, process: str, windows: Mapping[int, Window]) -> None:
        """Counts only grow, so a message that comes late or twice does no harm."""
        for key, window in windows.items():
            known = self._spent[key].setdefault(process, {})
            known |= {second: max(spent, known.get(second, spent)) for second, spent in window.items()}

    def _windows(self, key: int, now: float) -> dict[str, Window]:
        recent = (
            (process, {second: spent for second, spent in window.items() if second >= int(now) - WINDOW_S})
            for process, window in self._spent.pop(key, {}).items()
        )
        if windows := {process: window for process, window in recent if window}:
            self._spent[key] = windows
        return windows
