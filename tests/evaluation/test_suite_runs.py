"""Asking a suite's cases, and the verdict on their marks."""

import io
import json
from statistics import fmean
from xml.etree import ElementTree

import pytest
import tenacity
from hypothesis import given
from hypothesis import strategies as st

from slipway.core.errors import Code, SlipwayError
from slipway.evaluation.suites import runner
from slipway.evaluation.suites.cases import stored_cases
from slipway.evaluation.suites.junit import as_junit
from slipway.evaluation.suites.reader import read_suite
from slipway.evaluation.suites.runner import Service, SuiteRun, run_suite
from slipway.evaluation.suites.verdict import Marks, case_results, judge_marks, stricter
from slipway.serving.access import SUBMISSION
from slipway.submission.model import EvalRule
from tests.support.evals import RULE, Pupils, RepliesInMemory, says, simulate, sums
from tests.support.serving import serving


@pytest.fixture(autouse=True)
def no_waits(monkeypatch):
    monkeypatch.setattr(runner._Caller._post.retry, "wait", tenacity.wait_none())


def run_on(url, data=None, *, is_sampled=False, against="old", judge=None):
    file = read_suite(data or sums(20), "", judge)

    def service(name):
        return name and Service(name, url, lambda: {SUBMISSION: name}, 2, is_sampled)

    sides = map(service, ("new", against, judge))
    return SuiteRun(
        RULE, file.digest, file.cases, lambda: stored_cases(io.BytesIO(file.stored)), RepliesInMemory(), *sides
    )


def test_a_request_that_fails_is_retried_and_never_counts_as_wrong():
    faults = [lambda each: each.hang_up(), *(lambda each, s=s: each.reply(s, {}) for s in (500, 200, 503, *[429] * 9))]
    pupils = Pupils(new=20)
    pupils.fault = lambda exchange, number: number == 7 and faults and (faults.pop(0)(exchange), True)
    with serving(pupils) as url:
        assert (run_suite(run_on(url, against=None)).score, faults) == (1, [])


def test_after_an_outage_or_a_stop_it_asks_only_what_is_missing():
    pupils = Pupils(new=10, old=20)
    pupils.fault = lambda exchange, number: number == 9 and (exchange.reply(500, "9 + 1?"), True)
    with serving(pupils) as url:
        run = run_on(url)
        assert run_suite(run, should_stop=lambda: True) is None
        with pytest.raises(SlipwayError) as raised:
            run_suite(run)
        assert (raised.value.code, raised.value.retryable, "9 + 1" in str(raised.value)) == (
            Code.CLUSTER_NOT_READY,
            True,
            False,
        )
        pupils.fault = lambda *_: False
        found = run_suite(run)
    assert (pupils.asked, found.score, found.against.score) == ({"new": 20, "old": 20}, 0.5, 1)
    assert (found.verdict, [each.case for each in found.flipped]) == ("worse", list(range(11, 21)))


def test_a_case_that_the_model_refuses_does_not_pass_and_is_counted():
    pupils = Pupils(new=20)
    pupils.fault = lambda exchange, number: number > 15 and (exchange.reply(400, {"error": {"message": "Long."}}), True)
    with serving(pupils) as url:
        found = run_suite(run_on(url, against=None))
    assert (found.score, found.refused, found.verdict) == (0.75, 5, "scored")


@pytest.mark.parametrize(("knows", "rounds"), [(20, 1), (19, 4), (2, 1)])
def test_a_sampled_model_is_asked_again_with_new_seeds_only_while_it_is_in_doubt(knows, rounds):
    pupils, seeds = Pupils(new=knows, old=20), {"new": set(), "old": set()}
    pupils.fault = lambda exchange, _: seeds[exchange.headers[SUBMISSION]].add(json.loads(exchange.body)["seed"])
    with serving(pupils) as url:
        assert run_suite(run_on(url, is_sampled=True)).rounds == rounds
    assert (seeds["new"], len(seeds["new"])) == (seeds["old"], 20 * rounds)


def test_tool_calls_and_rubrics_are_graded_from_what_the_services_send():
    def answer(exchange):
        question = json.loads(exchange.body)["messages"][-1]["content"]
        if exchange.headers[SUBMISSION] == "wise":
            return says(exchange, json.dumps({"pass": "Kind" in question}))
        return says(exchange, None, tool_calls=[{"function": {"name": "rain", "arguments": question}}])

    call = {"type": "tool-calls", "value": {"name": "rain", "arguments": {"city": "Oslo"}}}
    cases = [{"input": each, "assert": [call]} for each in ('{ "city":"Oslo" }', '{"city": "Os')]
    cases += [{"input": "{}", "assert": [{"type": "llm-rubric", "value": each}]} for each in ("Kind", "Short")]
    with serving(answer) as url:
        run_suite(run := run_on(url, json.dumps(cases).encode(), against=None, judge="wise"))
    assert run.replies.marks("new") == {1: "1", 2: "0", 3: "1", 4: "0"}


def judged(lost, gained, count, **limits):
    same = "1" * (count - lost - gained)
    sides = Marks("new", "0" * lost + "1" * gained + same), Marks("old", "1" * lost + "0" * gained + same)
    return judge_marks(EvalRule(suite="sums", **limits), "digest", *sides), sides


@pytest.mark.parametrize(
    ("lost", "gained", "count", "limits", "verdict"),
    [
        (0, 0, 40, {}, "no_worse"),
        (3, 0, 40, {}, "no_worse"),
        (4, 0, 40, {}, "worse"),
        (3, 0, 40, {"max_drop": 0.05}, "worse"),
        (2, 0, 40, {"max_drop": 0.05}, "no_worse"),
        (1, 1, 40, {"min_score": 0.98}, "worse"),
        (1, 1, 40, {"min_score": 0.975}, "no_worse"),
        (150, 50, 10_000, {}, "worse"),
        (110, 90, 10_000, {}, "no_worse"),
        (0, 9, 40, {}, "better"),
        (1, 0, 1, {}, "worse"),
    ],
)
def test_the_verdict(lost, gained, count, limits, verdict):
    found, _ = judged(lost, gained, count, **limits)
    assert (found.verdict, found.got_worse, found.got_better) == (verdict, lost, gained)


@given(st.integers(0, 20), st.integers(0, 20), st.integers(0, 160))
def test_a_model_that_is_not_behind_is_never_worse_and_one_more_lost_case_never_helps(lost, gained, same):
    found, one_more = (judged(each, gained, lost + gained + same + 1)[0] for each in (lost, lost + 1))
    assert found.verdict != "worse" or (lost > gained and one_more.verdict == "worse")


LIMIT = st.none() | st.sampled_from([0, 0.05, 0.5])
RULES = st.builds(EvalRule, suite=st.just("sums"), min_score=LIMIT, max_drop=LIMIT)


@given(RULES, RULES, st.integers(0, 25), st.integers(0, 5))
def test_what_fails_either_of_two_rules_fails_them_together(one, other, lost, gained):
    fails = [
        judged(lost, gained, 40, **rule.model_dump(exclude={"suite"}))[0].verdict == "worse"
        for rule in (one, other, stricter(one, other))
    ]
    assert fails[2] == (fails[0] or fails[1])


@pytest.mark.extended
@pytest.mark.parametrize("is_sampled", [False, True])
def test_an_equal_model_is_rarely_blocked_and_a_worse_one_nearly_always(is_sampled):
    def blocked(count, drop):
        return fmean(simulate(seed, count, drop, is_sampled=is_sampled).verdict == "worse" for seed in range(500))

    assert max(blocked(40, 0), blocked(200, 0)) <= 0.05
    assert blocked(200, 0.1) >= 0.9
    claimed = fmean(simulate(seed, 40, is_sampled=is_sampled).smallest_drop for seed in range(100))
    assert claimed > 0.1
    assert blocked(40, claimed) >= 0.85


@pytest.mark.parametrize(("lost", "failures", "skipped"), [(2, 0, 2), (9, 10, 0)])
def test_junit_has_failures_only_if_the_verdict_is_worse(lost, failures, skipped):
    found, sides = judged(lost, 1, 40)
    cases = [each.model_copy(update={"reply": "<a>&\x00\x1b\uffff"}) for each in case_results(*sides)]
    [suite] = ElementTree.fromstring(as_junit(found, cases))
    assert [int(suite.get(key)) for key in ("tests", "failures", "skipped")] == [41, failures, skipped]
    assert "<a>&" in "".join(suite.itertext())
