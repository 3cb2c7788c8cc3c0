"""Draws the two members of a battle."""

import random
from collections.abc import Mapping

from slipway.core.refusals import WrongStateError

_MOST_WEIGHT = 50
"""So that a new member does not take every battle until the arena is next judged."""


def draw(members: Mapping[str, tuple[float, float]], chance: random.Random) -> list[str]:
    """One that may be the best, by Thompson sampling, and a rival, by how uncertain its rating is. In a drawn order.

    Each member has a rating and its standard error. Battles with the best retire it soonest, so few go to others.
    """
    if len(members) < 2:
        raise WrongStateError("The arena has fewer than two members that still battle.", "Submit another to it.")
    favourite = max(members, key=lambda name: chance.gauss(*members[name]))
    rivals = [name for name in members if name != favourite]
    [rival] = chance.choices(rivals, [min(members[name][1], _MOST_WEIGHT) for name in rivals])
    return chance.sample([favourite, rival], 2)
