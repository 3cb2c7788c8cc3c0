"""Arenas whose voters follow known ratings."""

import random
import statistics
from collections import defaultdict
from typing import NamedTuple

from slipway.arenas.arena import Rules
from slipway.arenas.ratings import AVERAGE, Rating, Record, draw, fit, retirements
from slipway.ledger.arenas import battles


class Outcome(NamedTuple):
    regret: float
    """How many points the last member left is below the best."""
    battles: int
    covered: float
    """The share of the final intervals that hold the truth."""
    best_was_called_worse: bool


def simulate(seed, members=10, spread=40, max_battles=5000, between_judgings=100):
    chance = random.Random(seed)
    truth = {f"m{number}": chance.gauss(0, spread) for number in range(members)}
    ratings, battling, wins = dict.fromkeys(truth, Rating()), list(truth), defaultdict(lambda: [0, 0])
    best, is_wronged = max(truth, key=truth.get), False
    while len(battling) > 1:
        for _ in range(between_judgings):
            a, b = sorted(draw({name: ratings[name] for name in battling}, chance))
            wins[a, b][chance.random() > 1 / (1 + 10 ** ((truth[b] - truth[a]) / 400))] += 1
        ratings = fit(list(truth), records := [Record(*pair, *won, 0) for pair, won in wins.items()])
        for retired in list(retirements(battling, ratings, records, Rules(max_battles=max_battles))):
            battling.remove(retired.member)
            is_wronged |= retired.member == best and retired.is_shown_worse
    shift = AVERAGE - statistics.fmean(truth.values())
    intervals = {name: rating.interval for name, rating in ratings.items()}
    covered = statistics.fmean(low <= truth[name] + shift <= high for name, (low, high) in intervals.items())
    return Outcome(truth[best] - truth[battling[0]], sum(map(sum, wins.values())), covered, is_wronged)


def win(ledger, arena, winner, loser, times):
    for _ in range(times):
        battles.vote(ledger, battles.record(ledger, arena, loser, winner, "tests"), "tests", "b")
