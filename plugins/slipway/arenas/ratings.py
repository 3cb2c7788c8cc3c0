"""An arena's statistics: its ratings, which members battle next, and which are retired.

Ratings are Bradley-Terry's, on Elo's scale. They need only each pair's totals, however many votes there are.
Retirement uses a test that stays valid however often it is made.

For two members, each vote that is no tie multiplies the likelihood ratio of "better by some gap" to "equal". Unless
that one really is better, Ville's inequality bounds the chance that the product ever reaches 1/alpha by alpha. That
holds however the pairs were drawn, and even where the ratings' model does not fit.
"""

import math
import random
import statistics
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from slipway.arenas.arena import Rules
from slipway.core.errors import RefusalError

POINTS_PER_LOGIT = 400 / math.log(10)
AVERAGE = 1000
_ERRORS_FOR_95 = 2.3
"""More than the usual 1.96, which held the truth 92% of the time: a member's battles stop when its luck is worst."""
_SETTLED_AFTER = 50
"""With fewer battles, a member counts less towards the average, which it would only make uncertain."""
_MOST_WEIGHT = 50
"""So that a new member does not take every battle until the arena is next judged."""
ALPHA = 0.05
"""The chance that the best member is ever called worse than any other."""
_GAPS = (15, 30, 60, 120, 400)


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


def draw(members: Mapping[str, tuple[float, float]], chance: random.Random) -> list[str]:
    """One that may be the best, by Thompson sampling, and a rival, by how uncertain its rating is. In a drawn order.

    Each member has a rating and its standard error. Battles with the best retire it soonest, so few go to others.
    """
    if len(members) < 2:
        raise RefusalError(409, "The arena has fewer than two members that still battle.", "Submit another to it.")
    favourite = max(members, key=lambda name: chance.gauss(*members[name]))
    rivals = [name for name in members if name != favourite]
    [rival] = chance.choices(rivals, [min(members[name][1], _MOST_WEIGHT) for name in rivals])
    return chance.sample([favourite, rival], 2)


class Retirement(NamedTuple):
    member: str
    lost_to: str
    is_shown_worse: bool
    """Otherwise it reached the cap."""
    reason: str


def retirements(
    battling: Collection[str], ratings: Mapping[str, Rating], records: Sequence[Record], rules: Rules
) -> Iterator[Retirement]:
    """Only by a member that is rated higher, so the first always stays."""
    ranked, battles = sorted(battling, key=lambda name: -ratings[name].points), count_battles(records)
    wins = {(a, b): won for a, b, won, _, _ in records} | {(b, a): won for a, b, _, won, _ in records}
    for place, member in enumerate(ranked):
        for better in ranked[:place] if battles[member] >= rules.min_battles else ():
            lost, won = wins.get((better, member), 0), wins.get((member, better), 0)
            if _e_value(lost, won) >= (len(ratings) - 1) / ALPHA:
                reason = f"It was shown to be worse than {better}, which won {lost:,} of their battles to {won:,}."
                yield Retirement(member, better, True, reason)
                break
            if min(battles[member], battles[better]) >= rules.max_battles:
                gap = ratings[better].points - ratings[member].points
                reason = (
                    f"After {battles[member]:,} battles, which reach the cap, it was {gap:.0f} points behind {better}."
                )
                yield Retirement(member, better, False, reason)
                break


def _e_value(wins: int, losses: int) -> float:
    chances = (1 / (1 + math.exp(-gap / POINTS_PER_LOGIT)) for gap in _GAPS)
    logs = (wins * math.log(2 * chance) + losses * math.log(2 * (1 - chance)) for chance in chances)
    return statistics.fmean(math.exp(min(each, 100)) for each in logs)
