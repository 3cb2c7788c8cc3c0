"""Bradley-Terry ratings on Elo's scale. They need only each pair's totals, however many votes there were."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

POINTS_PER_LOGIT = 400 / math.log(10)
AVERAGE = 1000
_ERRORS_FOR_95 = 2.3
"""More than the usual 1.96, which held the truth 92% of the time: a member's battles stop when its luck is worst."""
_SETTLED_AFTER = 50
"""With fewer battles, a member counts less towards the average, which it would only make uncertain."""


class Record(NamedTuple):
    """The votes on two members' battles."""

    a: str
    b: str
    a_won: int
    b_won: int
    tied: int


class Rating(NamedTuple):
    points: float = AVERAGE
    error: float = 2 * POINTS_PER_LOGIT
    """The standard error. This much before any battle."""

    @property
    def interval(self) -> tuple[float, float]:
        return self.points - _ERRORS_FOR_95 * self.error, self.points + _ERRORS_FOR_95 * self.error


def count_battles(records: Iterable[Record]) -> Counter[str]:
    battles = Counter[str]()
    for a, b, *votes in records:
        battles.update(dict.fromkeys((a, b), sum(votes)))
    return battles


def fit(members: Sequence[str], records: Sequence[Record]) -> dict[str, Rating]:
    """A tie is half a win. Each member also has one tie with an imagined one, which keeps every rating finite."""
    import choix  # It brings SciPy, which is slow to load and not in the gateway's image.
    import numpy as np

    if not (battles := count_battles(records)).total():
        return dict.fromkeys(members, Rating())
    place = {name: number for number, name in enumerate(members)}
    wins = np.zeros((len(members) + 1,) * 2)
    wins[-1, :-1] = wins[:-1, -1] = 0.5
    for a, b, a_won, b_won, tied in records:
        wins[place[a], place[b]], wins[place[b], place[a]] = a_won + tied / 2, b_won + tied / 2
    strengths = choix.ilsr_pairwise_dense(wins, max_iter=10_000, tol=1e-6)

    chances = 1 / (1 + np.exp(strengths - strengths[:, None]))
    shared = (wins + wins.T) * chances * chances.T
    covariance = np.linalg.inv((np.diag(shared.sum(axis=1)) - shared)[:-1, :-1])  # Of Fisher's information.
    weights = np.minimum([battles[name] for name in members], _SETTLED_AFTER)
    from_average = np.eye(len(members)) - weights / weights.sum()
    points = AVERAGE + POINTS_PER_LOGIT * from_average @ strengths[:-1]
    errors = POINTS_PER_LOGIT * np.sqrt(np.diag(from_average @ covariance @ from_average.T))
    return {name: Rating(float(points[number]), float(errors[number])) for name, number in place.items()}
