"""Whether a candidate is worse than its incumbent, by a test that stays valid however often it is made.

Traffic is cut into blocks that have requests on both sides. Given how many of a block's requests went badly, an equal
candidate's share of them is hypergeometric, whatever the rate was at the time. Each block multiplies the likelihood
ratio of "worse by some odds ratio" to "equal". By Ville's inequality, that product ever reaches 1/alpha with a chance
of at most alpha.
"""

import math
import statistics
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from slipway.serving.canary_counts import Counts, Observation

ALPHA = 0.05
"""The chance that an equal candidate is called worse, over all signals together."""
_ODDS_RATIOS = (2, 5, 30)
_LEAST_IN_BLOCK = 3
_SLOW, _SLOW_SHARE, _LEAST_FOR_SLOW = 1.5, 0.9, 20
"""An answer is slow if it begins this many times as late as that share of the incumbent's earlier ones."""

Rate = tuple[int, int]
"""How many went badly, of how many."""
_SIGNALS: dict[str, Callable[[Counts, float], Rate]] = {
    "failed": lambda counts, _: (counts.failed, counts.requests),
    "were slow": lambda counts, slow_s: (counts.slower_than(slow_s), counts.latencies.total()) if slow_s else (0, 0),
    "were empty": lambda counts, _: (counts.empty, counts.requests - counts.failed),
    "were cut off": lambda counts, _: (counts.cut_off, counts.requests - counts.failed),
    "that were rated got a thumbs down": lambda counts, _: (counts.disliked, counts.rated),
}


class Evidence(NamedTuple):
    signal: str
    candidate: Rate
    incumbent: Rate

    def __str__(self) -> str:
        theirs = f"{self.incumbent[0]:,} of {self.incumbent[1]:,}"
        return f"{self.candidate[0]:,} of its {self.candidate[1]:,} answers {self.signal}, against {theirs}"


class _Test:
    def __init__(self) -> None:
        self._log_ratios, self._waiting, self.totals = [0.0] * len(_ODDS_RATIOS), [0, 0, 0, 0], [0, 0, 0, 0]

    def add(self, rate: Rate, *, is_candidate: bool) -> None:
        for place, count in enumerate(rate, start=0 if is_candidate else 2):
            self._waiting[place] += count
            self.totals[place] += count
        if min(self._waiting[1], self._waiting[3]) >= _LEAST_IN_BLOCK:
            block, self._waiting = self._waiting, [0, 0, 0, 0]
            self._log_ratios = [sum(pair) for pair in zip(self._log_ratios, _log_ratios(*block), strict=True)]

    @property
    def e_value(self) -> float:
        return statistics.fmean(math.exp(min(each, 100)) for each in self._log_ratios)


class Judge:
    def __init__(self) -> None:
        self._tests, self._incumbent = {signal: _Test() for signal in _SIGNALS}, Counts()
        self._slow_s = 0.0
        self._last: object = None

    def add(self, observations: Iterable[Observation]) -> None:
        """In the order of their times."""
        for at, is_candidate, counts in observations:
            # The limit comes only from earlier traffic. Otherwise the incumbent would be judged by itself.
            if at != self._last and self._incumbent.latencies.total() >= _LEAST_FOR_SLOW:
                self._slow_s = _SLOW * (self._incumbent.latency_s(_SLOW_SHARE) or 0)
            self._last = at
            for signal, rate_of in _SIGNALS.items():
                self._tests[signal].add(rate_of(counts, self._slow_s), is_candidate=is_candidate)
            if not is_candidate:
                self._incumbent += counts

    @property
    def evidence(self) -> Evidence | None:
        """None unless the candidate has been shown to be worse."""
        signal, test = max(self._tests.items(), key=lambda each: each[1].e_value)
        bad, requests, their_bad, their_requests = test.totals
        is_shown = test.e_value >= len(_SIGNALS) / ALPHA
        return Evidence(signal, (bad, requests), (their_bad, their_requests)) if is_shown else None


def _log_ratios(bad: int, requests: int, their_bad: int, their_requests: int) -> Iterator[float]:
    """For each odds ratio: Fisher's noncentral hypergeometric likelihood of the block, over the central one's."""
    all_bad = bad + their_bad
    ways = {
        own: _log_choose(requests, own) + _log_choose(their_requests, all_bad - own)
        for own in range(max(0, all_bad - their_requests), min(all_bad, requests) + 1)
    }
    for log_odds in map(math.log, _ODDS_RATIOS):
        tilted = _log_sum([each + own * log_odds for own, each in ways.items()])
        yield bad * log_odds - tilted + _log_sum(list(ways.values()))


def _log_choose(count: int, chosen: int) -> float:
    return math.lgamma(count + 1) - math.lgamma(chosen + 1) - math.lgamma(count - chosen + 1)


def _log_sum(logs: list[float]) -> float:
    top = max(logs)
    return top + math.log(sum(math.exp(each - top) for each in logs))
