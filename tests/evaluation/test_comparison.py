import pytest
from hypothesis import given
from hypothesis import strategies as st

from slipway.core.intervals import wilson_interval
from slipway.evaluation.comparison import Comparison, Contestant, Reply, Round

EMPTY = Comparison(a=Contestant(submission_id="a"), b=Contestant(submission_id="b"), judge="a", reward_repo="r")
REPLIES = st.builds(
    Reply, text=st.sampled_from(["", "Hi.", "No."]), score=st.integers(-2, 2), seconds=st.integers(0, 9)
)


@pytest.mark.parametrize(
    ("wins", "count", "expected"), [(81, 263, (0.2553, 0.3662)), (15, 148, (0.0624, 0.1605)), (0, 20, (0, 0.1611))]
)
def test_the_interval_is_wilsons_as_newcombe_tabulated_it_in_1998(wins, count, expected):
    assert wilson_interval(wins / count, count) == pytest.approx(expected, abs=5e-5)


@given(st.lists(st.tuples(REPLIES, REPLIES), min_size=1, max_size=40))
def test_swapping_the_models_swaps_the_result_and_a_model_never_beats_itself(pairs):
    straight, swapped, mirrored = (
        EMPTY.after([Round(message="", a=pair[a], b=pair[b]) for pair in pairs]) for a, b in ((0, 1), (1, 0), (0, 0))
    )
    assert (straight.a.wins, straight.ties) == (swapped.b.wins, swapped.ties)
    assert straight.winner == {"a": "b", "b": "a", None: None}[swapped.winner]
    assert straight.interval[0] <= straight.win_rate <= straight.interval[1]
    assert (mirrored.winner, mirrored.win_rate) == (None, 0.5)
