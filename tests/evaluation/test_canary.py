"""A canary's test, in seeded simulations."""

import statistics

import pytest

from tests.support.canaries import Model, simulate


@pytest.mark.parametrize("strains", [(1,), (1, 1, 30, 2)], ids=["steady", "incidents on both sides"])
def test_an_equal_candidate_is_rolled_back_in_at_most_one_canary_of_twenty(strains):
    assert [simulate(Model(), seed, strains=strains)[0] for seed in range(60)].count("worse") <= 3


def test_one_that_fails_a_tenth_of_its_requests_is_stopped_before_twenty_have():
    ends = [simulate(Model(failed=0.1), seed) for seed in range(40)]
    assert {state for state, _ in ends} == {"worse"}
    assert statistics.median(failed for _, failed in ends) < 20


@pytest.mark.parametrize("worse", [Model(median_s=0.9), Model(empty=0.15), Model(cut_off=0.3)])
def test_a_slow_empty_or_cut_off_one_is_stopped(worse):
    assert {simulate(worse, seed)[0] for seed in range(10)} == {"worse"}


def test_a_better_one_is_promoted():
    assert {simulate(Model(0, 0, 0, 0.1), seed)[0] for seed in range(10)} == {"promoted"}
