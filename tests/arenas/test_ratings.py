import random
import statistics
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slipway.arenas.arena import Rules
from slipway.arenas.ratings import AVERAGE, Rating, Record, draw, fit, retirements
from tests.support.arenas import simulate

VOTES = st.sampled_from([0, 1, 7, 300, 1_000_000])
RECORDS = st.dictionaries(st.sampled_from(["ab", "ac", "ad", "bc", "bd", "cd"]), st.tuples(VOTES, VOTES, VOTES)).map(
    lambda found: [Record(*pair, *votes) for pair, votes in found.items()]
)


def test_ten_wins_for_each_loss_are_400_points_and_a_tie_is_half_a_win():
    ratings = fit("ab", [Record("a", "b", 95_000, 5_000, 10_000)])
    assert [ratings[name].points for name in "ab"] == pytest.approx([1200, 800], abs=0.1)


@settings(max_examples=40)
@given(RECORDS, st.integers(1, 5000))
def test_any_votes_give_finite_ratings_and_never_retire_the_first(records, cap):
    ratings = fit("abcd", records)
    assert all(abs(points - AVERAGE) < 20_000 and 0 <= error < 5000 for points, error in ratings.values())
    retired = list(retirements("abcd", ratings, records, Rules(min_battles=1, max_battles=cap)))
    assert len({each.member for each in retired}) == len(retired) < 4
    assert all(ratings[each.lost_to].points >= ratings[each.member].points for each in retired)


def test_an_equal_member_is_seldom_called_worse_however_often_it_is_judged():
    rules = Rules(min_battles=1)

    def is_ever_called_worse(chance):
        ratings, won = {"rival": Rating(1001), "equal": Rating(999)}, 0
        for played in range(1, 600):
            won += chance.random() < 0.5
            if any(retirements(ratings, ratings, [Record("rival", "equal", won, played - won, 0)], rules)):
                return True
        return False

    assert statistics.fmean(is_ever_called_worse(random.Random(seed)) for seed in range(200)) <= 0.05


def test_a_new_member_gets_its_share_and_the_order_tells_nothing():
    members = {"best": Rating(1100, 8), "worst": Rating(900, 8), "middle": Rating(1000, 8), "new": Rating()}
    chance = random.Random(0)
    pairs = [draw(members, chance) for _ in range(4000)]
    played, first = Counter(name for pair in pairs for name in pair), Counter(a for a, _ in pairs)
    assert played["new"] > 2000
    assert min(played.values()) > 200
    assert first["best"] / played["best"] == pytest.approx(0.5, abs=0.03)


def test_simulated_arenas_find_a_member_near_the_best_with_few_battles():
    regrets, battles, covered, _ = zip(*(simulate(seed, between_judgings=400) for seed in range(20)), strict=True)
    assert sum(regret > 10 for regret in regrets) <= 1
    assert statistics.fmean(battles) <= 12_500
    assert statistics.fmean(covered) >= 0.93  # Of only 200. The benchmark holds 5,000 to 95%.
