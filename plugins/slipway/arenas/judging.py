"""Which members are retired, by a test that stays valid however often it is made.

For two members, each vote that is no tie multiplies the likelihood ratio of "better by some gap" to "equal". Unless
that one really is better, Ville's inequality bounds the chance that the product ever reaches 1/alpha by alpha. That
holds however the pairs were drawn, and even where the ratings' model does not fit.
"""

import math
import statistics
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from slipway.arenas.ratings import POINTS_PER_LOGIT, Rating, Record, count_battles

ALPHA = 0.05
"""The chance that the best member is ever called worse than any other."""
_GAPS = (15, 30, 60, 120, 400)


class Retirement(NamedTuple):
    member: str
    lost_to: str
    is_shown_worse: bool
    """Otherwise it reached the cap."""
    reason: str


def retirements(
    battling: Collection[str], ratings: Mapping[str, Rating], records: Sequence[Record], max_battles: int
) -> Iterator[Retirement]:
    """Only by a member that is rated higher, so the first always stays."""
    ranked, battles = sorted(battling, key=lambda name: -ratings[name].points), count_battles(records)
    wins = {(a, b): won for a, b, won, _, _ in records} | {(b, a): won for a, b, _, won, _ in records}
    for place, member in enumerate(ranked):
        for better in ranked[:place]:
            lost, won = wins.get((better, member), 0), wins.get((member, better), 0)
            if _e_value(lost, won) >= (len(ratings) - 1) / ALPHA:
                reason = f"It was shown to be worse than {better}, which won {lost:,} of their battles to {won:,}."
                yield Retirement(member, better, True, reason)
                break
            if min(battles[member], battles[better]) >= max_battles:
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
