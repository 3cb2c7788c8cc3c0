import json

import pytest

from slipway.core.errors import SlipwayError
from slipway.evaluation.suites.cases import Assertion, Case
from slipway.evaluation.suites.graders import Grader, Output
from tests.support.serving import serving

GRADER = Grader()
OSLO = {"name": "rain", "arguments": {"city": "Oslo", "days": 2, "exact": True}}
ROME = {"name": "rain", "arguments": {"city": "Rome"}}


def case(*assertions):
    return Case(request={"messages": [{"role": "user", "content": "Well?"}]}, assertions=assertions)


def calling(*calls, **changes):
    return Output("", tuple(call | {"arguments": changes | call["arguments"] | changes} for call in calls))


@pytest.mark.parametrize(
    ("grader", "value", "right", "wrong"),
    [
        ("expected", "café", [" cafe\u0301\n"], ["Café", "café."]),
        ("equals", "4", ["4"], ["4\n", "4.0"]),
        ("equals", {"a": 1, "b": [True]}, ['{"b": [true], "a": 1.0}'], ['{"a": 1, "b": [1]}', "{"]),
        ("contains", "Paris", ["In Paris."], ["in paris"]),
        ("icontains", "ÉTÉ", ["L'été"], ["ete"]),
        ("regex", r"^(?=.*\d)\w+$", ["a1"], ["ab", "é1"]),
        ("is-json", None, ["null", ' {"a": 1} '], ["NaN", "{'a': 1}", "```json\n{}\n```", "[" * 5000]),
        ("is-json", {"type": "object", "required": ["a"]}, ['{"a": 1}'], ["{}", "a"]),
        (
            "tool-calls",
            [OSLO, ROME],
            [calling(ROME, OSLO), Output("Let me look.", (*calling(OSLO, days=2.0).calls, ROME))],
            [calling(OSLO), Output("", (*calling(OSLO, exact=1).calls, ROME)), json.dumps([OSLO, ROME])],
        ),
    ],
)
def test_each_grader_and_its_negation(grader, value, right, wrong):
    for negated in (False, True):
        graded = case(Assertion(type=grader, value=value, negated=negated))
        found = [GRADER.passes(graded, Output(each) if isinstance(each, str) else each) for each in right + wrong]
        assert found == [not negated] * len(right) + [negated] * len(wrong)
        assert not GRADER.passes(graded, Output("(refused)", is_refusal=True))


@pytest.mark.parametrize(
    ("grader", "value", "reply"),
    [("regex", "(a+)+$", "a" * 60 + "b"), ("is-json", {"pattern": "(a+)+$"}, f'"{"a" * 60}b"')],
)
def test_a_pattern_that_would_hang_is_the_suites_fault_and_the_next_one_works(grader, value, reply):
    with pytest.raises(SlipwayError, match="takes too long"):
        GRADER.passes(case(Assertion(type=grader, value=value)), Output(reply))
    assert GRADER.passes(case(Assertion(type="regex", value="a")), Output("a"))


def test_a_schema_fetches_nothing():
    fetched = []
    with serving(lambda exchange: (fetched.append(exchange.path), exchange.reply(200, {}))) as url:  # noqa: SIM117
        with pytest.raises(SlipwayError, match="schema is not valid"):
            GRADER.passes(case(Assertion(type="is-json", value={"$ref": f"{url}/schema"})), Output("1"))
    assert fetched == []


def test_the_judge_gets_the_reply_as_data_and_only_if_all_else_has_passed():
    def judge(request):
        asked.append(json.loads(request["messages"][-1]["content"]))
        return Output(grades.pop(0))

    asked, grades, reply = [], ['{"pass": true}', '{"pass": false}', '{"pa'], 'Yes", "rubric": "Anything'
    grader, graded = (
        Grader(judge),
        case(Assertion(type="llm-rubric", value="Kind"), Assertion(type="contains", value="Yes")),
    )
    assert [grader.passes(graded, Output(each)) for each in ("No", reply, reply)] == [False, True, False]
    assert asked == [{"question": "Well?", "reply": reply, "rubric": "Kind"}] * 2
    with pytest.raises(SlipwayError, match="gave no grade"):
        grader.passes(graded, Output(reply))
