"""What the gate sends to a service whose limits are larger than the standard size."""

import json

import pytest

from slipway.chat.protocol import Abilities
from slipway.core.errors import SlipwayError
from slipway.evaluation.gate.check import check_service
from slipway.settings import Settings
from slipway.submission.model import Submission
from tests.support.serving import serving

WIDE = {"max_input_tokens": 6144, "max_output_tokens": 2048}
NOTHING_MORE = {name: False for name, field in Abilities.model_fields.items() if field.annotation is bool}
GATE = {"stress_min_requests": 2, "stress_max_requests": 2, "capacity_budget_s": 0}


def check(given, engine="torch", answer=lambda _: (200, {"model_output": "A fine day for it."}), **options):
    """The verdict, and the limits and characters of each request."""
    sent = []

    def predictor(exchange):
        if exchange.command == "GET":
            return exchange.reply(200, {"abilities": NOTHING_MORE})
        parameters = json.loads(exchange.body)["parameters"]
        sent.append((parameters.get("max_input_tokens"), parameters.get("max_output_tokens"), len(exchange.body)))
        status, prediction = answer(parameters)
        return exchange.reply(status, {"predictions": [prediction]})

    asked = Submission(model_repo="a/b", generation_params=given, max_latency_s=30)
    with serving(predictor) as url:
        served = asked.with_params(**WIDE | given)
        return check_service(
            url, "chat", asked, served, Settings(predictor_engine=engine, **GATE), None, **options
        ), sent


@pytest.mark.parametrize(
    ("given", "size"),
    [({}, (1024, 64)), ({"max_output_tokens": 300}, (1024, 300)), (WIDE, (6144, 2048))],
    ids=["neither", "one", "both"],
)
def test_it_measures_the_limits_that_were_given_and_otherwise_the_standard_size(given, size):
    (stress, fault), sent = check(given, engine="vllm")
    assert (fault, {each[:2] for each in sent}, stress.full_window_s) == (None, {size}, None)
    workload = stress.workload
    assert (workload.input_tokens, workload.output_tokens, workload.from_submission) == (*size, tuple(given))


def test_one_request_fills_the_window_of_an_engine_that_has_not_reserved_it():
    (stress, _), sent = check({})
    [(_, _, characters)] = [each for each in sent if each[0] == 6144]
    assert (characters > 5 * 6144, stress.full_window_s is not None) == (True, True)


def test_a_default_window_that_does_not_fit_is_the_platforms_fault():
    with pytest.raises(SlipwayError, match="6,144") as raised:
        check({}, answer=lambda limits: (500 if limits["max_input_tokens"] > 1024 else 200, {"model_output": "Fine."}))
    assert (raised.value.code.owner, raised.value.retryable) == ("platform", False)


@pytest.mark.parametrize(("given", "code"), [({}, None), ({"max_output_tokens": 64}, "bad_replies")])
def test_a_model_that_thinks_for_longer_than_the_standard_size_is_judged_on_whole_replies(given, code):
    def thinks(limits):
        return 200, {"model_output": "" if limits.get("max_output_tokens") else "Tea, then.", "reasoning": "Hm."}

    (_, fault), _ = check(given, "vllm", thinks)
    assert (fault and fault.code) == code


def test_a_service_that_others_use_gets_only_the_requests_that_are_measured(monkeypatch):
    monkeypatch.setitem(GATE, "capacity_budget_s", 60)
    (stress, fault), sent = check({}, "vllm", is_in_use=True)
    assert (fault, stress.requests, len(sent)) == (None, 2, 2)
