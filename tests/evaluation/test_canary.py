"""A canary's test, in seeded simulations."""

import pytest

from tests.support.canaries import Model, Traffic, simulate


@pytest.mark.parametrize("strains", [(1,), (1, 1, 30, 2)], ids=["steady", "incidents on both sides"])
@pytest.mark.extended
def test_an_equal_candidate_is_rolled_back_in_at_most_one_canary_of_twenty(strains):
    assert [simulate(Model(), seed, Traffic(strains=strains))[0] for seed in range(20)].count("promoted") >= 19


@pytest.mark.parametrize(
    "worse", [Model(fails_on=0.1), Model(hangs_on=0.1), Model(median_s=0.9), Model(empty=0.15), Model(cut_off=0.3)]
)
def test_one_that_fails_or_hangs_or_is_slow_empty_or_cut_off_is_stopped(worse):
    assert {simulate(worse, seed)[0] for seed in range(6)} == {"worse"}


@pytest.mark.extended
def test_harm_that_hides_among_many_who_give_up_is_not_promoted():
    noisy = Traffic(impatient=0.8, patience_s=0.45)
    assert "promoted" not in {simulate(Model(hangs_on=0.15), seed, noisy)[0] for seed in range(2)}


def test_whole_answers_are_slow_by_their_pace_and_not_by_their_length():
    def ends(model):
        return {simulate(model, seed, Traffic(streams=False, impatient=0))[0] for seed in range(3)}

    assert (ends(Model(tokens=150)), ends(Model(tokens=3)), ends(Model(median_s=0.9))) == (
        {"promoted"},
        {"promoted"},
        {"worse"},
    )


def test_a_better_one_is_promoted():
    assert {simulate(Model(empty=0, cut_off=0, median_s=0.1), seed)[0] for seed in range(4)} == {"promoted"}
