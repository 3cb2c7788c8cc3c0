import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slipway.core.errors import SlipwayError
from slipway.core.intervals import wilson_interval
from slipway.evaluation.comparison import Comparison, Contestant, Reply, Round
from slipway.evaluation.conversation_file import read_conversations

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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_file_of_conversations_is_a_list_or_lines_however_it_was_saved(encoding, line_end):
    values = ["Un café, s'il vous plaît", {"memory": "m", "chat_history": [{"sender": "Sam", "message": "Hi"}]}]
    lines = "".join(f"{json.dumps(value, ensure_ascii=False)}\n\n" for value in values)
    for text in (json.dumps(values, ensure_ascii=False, indent=1), lines):
        found = read_conversations(text.replace("\n", line_end).encode(encoding))
        assert [each.chat_history[0].message for each in found] == [values[0], "Hi"]


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (b"[]", "1 to 200"),
        (b'"x"\n' * 201, "1 to 200"),
        (b"Hello", "not JSON"),
        (b"[" * 10**5, "not JSON"),
        (b'"a" {"history": []}', "Conversation 2, at history"),
        (b" " * 10**6, "256 KiB"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_wrong_file_of_conversations_says_what_is_wrong(data, said):
    with pytest.raises(SlipwayError, match=said):
        read_conversations(data)
