"""Whether a candidate is worse than its incumbent, by a test that stays valid however often it is made.

A hash puts each conversation, or each user, on one side. So if the two sides are equal, a conversation that goes badly
is on the candidate's side with a chance of exactly the candidate's weight. That holds however unequal the users are,
and through incidents that hit both sides. Each conversation counts once, the first time that it goes badly. It
multiplies the likelihood ratio of "some times as often" to "as often". By Ville's inequality, an equal candidate's
ratio ever reaches 1/alpha with a chance of at most alpha.
"""

import math
import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import NamedTuple

ALPHA = 0.05
"""The chance that an equal candidate is called worse, over all signals together."""
_RATE_RATIOS = (2, 5, 30)
_SLOW, _LEAST_FOR_SLOW = 1.5, 20
"""An answer is slow if it takes this many times as long as in nine of ten of the incumbent's conversations."""
_HARM, _STANDARD_ERRORS = 0.1, 4
"""Before a promotion, losing this share of conversations must be this many standard errors from what was seen.

So many are needed because this is looked at again and again, and one conversation can count in several steps.
"""


class Observation(NamedTuple):
    """How one conversation or user fared in one step. A flag is set if it holds for any of its requests."""

    conversation: int
    weight: int
    """The candidate's percentage in that step."""
    is_candidate: bool
    at: datetime
    requests: int = 0
    answered: bool = False
    failed: bool = False
    unanswered: bool = False
    """The caller gave up, or is still waiting long after all others have been answered."""
    empty: bool = False
    cut_off: bool = False
    first_byte_s: float = 0
    """The longest, of streams."""
    whole_s: float = 0
    token_s: float = 0
    """The longest of answers that were not streamed: in all, and for each token."""
    rated: bool = False
    disliked: bool = False

    def merged(self, later: "Observation") -> "Observation":
        worst = {name: max(getattr(self, name), getattr(later, name)) for name in _OUTCOMES}
        return self._replace(requests=self.requests + later.requests, **worst)

    @property
    def is_lost(self) -> bool:
        return self.failed or self.unanswered


_OUTCOMES = Observation._fields[Observation._fields.index("answered") :]


class Evidence(NamedTuple):
    signal: str
    candidate: tuple[int, int]
    incumbent: tuple[int, int]
    """How many conversations went badly, of how many."""

    def __str__(self) -> str:
        own, theirs = (f"{bad:,} of {count:,}" for bad, count in (self.candidate, self.incumbent))
        return f"{own} conversations {self.signal}, against {theirs} of the incumbent's"


def evidence_of_harm(observations: Sequence[Observation]) -> Evidence | None:
    """None unless the candidate has been shown to be worse."""
    signals: dict[str, Callable[[Observation], bool]] = {
        "had a request that failed": lambda each: each.failed,
        "had a request that hung or was given up": lambda each: each.unanswered,
        "had a slow answer": _slowness(observations),
        "had an empty answer": lambda each: each.empty,
        "had an answer that was cut off": lambda each: each.cut_off,
        "gave a thumbs down": lambda each: each.disliked,
    }
    latest_first = sorted(observations, key=lambda each: -each.weight)
    for signal, went_badly in signals.items():
        first_times = {each.conversation: (each.weight, each.is_candidate) for each in latest_first if went_badly(each)}
        if _e_value(Counter(first_times.values())) >= len(signals) / ALPHA:
            bad = Counter(is_candidate for _, is_candidate in first_times.values())
            seen = Counter(side for _, side in {(each.conversation, each.is_candidate) for each in observations})
            return Evidence(signal, (bad[True], seen[True]), (bad[False], seen[False]))
    return None


def harm_is_ruled_out(observations: Sequence[Observation]) -> bool:
    """Where many callers give up on both sides, not being shown to be worse is too little for a promotion."""
    called = [each for each in observations if each.answered or each.is_lost]
    counts = Counter((each.weight, each.is_candidate) for each in called)
    lost = Counter((each.weight, each.is_candidate) for each in called if each.is_lost)
    bound = variance = 0.0
    for step in {weight for weight, _ in counts if counts[weight, True] and counts[weight, False]}:
        own, theirs = counts[step, True], counts[step, False]
        own_share, their_share, size = lost[step, True] / own, lost[step, False] / theirs, own * theirs / (own + theirs)
        bound += size * (own_share - their_share - _HARM * (1 - their_share))
        variance += size**2 * (own_share * (1 - own_share) / own + their_share * (1 - their_share) / theirs)
    return bound + _STANDARD_ERRORS * math.sqrt(variance) < 0


def _slowness(observations: Sequence[Observation]) -> Callable[[Observation], bool]:
    """A whole answer must be slow both in all and for each token, so that neither a long nor a short one is."""

    def limit(measure: str) -> float:
        times = [seconds for each in observations if not each.is_candidate and (seconds := getattr(each, measure))]
        return _SLOW * float(statistics.quantiles(times, n=10)[-1]) if len(times) >= _LEAST_FOR_SLOW else math.inf

    first_byte_s, whole_s, token_s = map(limit, ("first_byte_s", "whole_s", "token_s"))
    return lambda each: each.first_byte_s > first_byte_s or (each.whole_s > whole_s and each.token_s > token_s)


def _e_value(bad: Counter[tuple[int, bool]]) -> float:
    """`bad` counts conversations by the candidate's weight and their side."""

    def log_ratio(ratio: float) -> float:
        return sum(
            count * math.log((ratio if is_candidate else 1) / (1 + (ratio - 1) * weight / 100))
            for (weight, is_candidate), count in bad.items()
        )

    return statistics.fmean(math.exp(min(log_ratio(ratio), 100)) for ratio in _RATE_RATIOS)
