import json
import logging
import random
import threading
import time
from contextlib import nullcontext
from itertools import count, islice

import pytest

from slipway.client.declared import Entry
from slipway.core.errors import Code, SlipwayError
from slipway.evaluation.conversations import conversations
from slipway.evaluation.gate import check
from slipway.evaluation.gate.check import run_gate
from slipway.evaluation.gate.load import is_decided
from slipway.evaluation.gate.quality import check_accuracy, is_degenerate
from slipway.planning.workload import Workload
from slipway.settings import GateSettings
from slipway.storage.formats import Measurements
from slipway.submission.intake.validate import validate
from slipway.submission.model import Policy
from slipway.submission.resubmit import resubmission_conf
from tests.support.commands import slipway_json
from tests.support.ledger import MANIFEST, judged
from tests.support.serving import serving
from tests.support.tokenizers import byte_level

SETTINGS = GateSettings()


def says(reply):
    return lambda exchange: exchange.reply(200, {"predictions": [{"model_output": reply}]})


FINE = says("A fine day for it.")


def gate_on(answer, limit_s=30, settings=SETTINGS):
    with serving(answer) as url:
        return run_gate(url, Workload(input_tokens=64), limit_s, settings, None)


def test_the_percentiles_are_numpys_linear_ones():
    stress, fault = judged((14.235, 3.667, 8.078, 8.146, 2.768))
    assert list(stress.percentiles) == ["5", "10", "20", "30", "40", "50", "60", "70", "80", "90", "95", "99"]
    # 8.078 + 0.8 * (8.146 - 8.078) is 8.1324. The old log's 8.133 came from latencies before they were rounded.
    assert stress.percentiles["70"] == pytest.approx(8.133, abs=0.0011)
    assert (stress.mean_s, fault.code) == (7.379, Code.TOO_SLOW)
    assert "best_of" in fault.remedy


def passes(rng, slow_share):
    latencies = []
    while len(latencies) < SETTINGS.stress_max_requests and not is_decided(latencies, 4, SETTINGS):
        latencies.append(rng.uniform(4.01, 12) if rng.random() < slow_share else rng.uniform(0.5, 4))
    return judged(latencies).fault is None


def test_the_gate_is_wrong_about_at_most_one_service_in_twenty():
    rng = random.Random(0)
    assert sum(passes(rng, 0.5) for _ in range(1000)) <= 50
    assert sum(not passes(rng, 0.1) for _ in range(1000)) <= 50


def test_a_clear_case_stops_early_after_a_warm_up_that_is_not_counted(caplog):
    bodies = []
    with caplog.at_level(logging.INFO):
        stress, fault = gate_on(lambda exchange: (bodies.append(exchange.body), FINE(exchange)))
    assert fault is None
    assert 10 <= stress.requests == len(stress.latencies_s) <= 11
    assert len(set(bodies)) == stress.requests + SETTINGS.concurrency
    assert stress.sample_replies[0] == "A fine day for it."
    assert f"{stress.requests} requests of 64 tokens in and up to 64 out; 0 failed" in caplog.text
    assert "99th percentile" in caplog.text


def test_requests_go_at_the_set_concurrency():
    together = threading.Barrier(3, timeout=20)
    settings = GateSettings(concurrency=3, stress_min_requests=6, stress_max_requests=6)
    stress, _ = gate_on(lambda exchange: (together.wait(), FINE(exchange)), settings=settings)
    assert stress.requests == 6


def test_the_cap_on_time_ends_it():
    settings = GateSettings(stress_max_s=0.2)
    assert gate_on(lambda exchange: (time.sleep(0.25), FINE(exchange)), settings=settings).stress.requests == 2


def test_a_timeout_counts_as_slow(monkeypatch):
    monkeypatch.setattr(check, "_MIN_TIMEOUT_S", 0)
    stress, fault = gate_on(lambda _: time.sleep(1), limit_s=0.01)
    assert (fault.code, stress.failed) == (Code.TOO_SLOW, stress.requests)


@pytest.mark.parametrize(
    "answer",
    [
        lambda exchange: exchange.reply(500, {"error": "boom"}),
        lambda exchange: exchange.reply(200, ["nonsense"]),
        *map(says, [None, 7, "", " \n", "the " * 30, "!" * 64]),
    ],
)
def test_errors_and_garbage_are_bad_replies(answer):
    assert gate_on(answer).fault.code is Code.BAD_REPLIES


def test_resets_are_retried_and_not_blamed_on_the_submitter():
    numbers = count()
    stress, fault = gate_on(lambda exchange: exchange.hang_up() if next(numbers) in (0, 5) else FINE(exchange))
    assert (fault, stress.failed) == (None, 0)
    with pytest.raises(SlipwayError) as raised:
        gate_on(lambda exchange: exchange.hang_up())
    assert raised.value.code is Code.CLUSTER_NOT_READY


@pytest.mark.parametrize("reply", ["Yes.", "No, no, no!", "Hahaha, that is a good one", "...", "好的、わかりました。"])
def test_an_ordinary_short_reply_is_not_degenerate(reply):
    assert not is_degenerate(reply)


def test_conversations_overfill_the_window_and_end_with_the_user():
    for talk in islice(conversations(512, seed=1), 5):
        assert len(byte_level().encode(" ".join(turn.message for turn in talk.chat_history))) > 512
        assert talk.chat_history[-1].sender == talk.user_name


def test_the_command_runs_the_same_gate_on_any_predictor():
    def predictor(exchange):
        if exchange.path == "/v1/models":
            return exchange.reply(200, {"models": ["theirs"]})
        assert (exchange.path, len(json.loads(exchange.body)["instances"])) == ("/v1/models/theirs:predict", 1)
        return FINE(exchange)

    with serving(predictor) as url:
        code, result = slipway_json("stress", url, "--max-latency-s", 30)
        assert (code, result["stress"]["passed"]) == (0, True)
        code, result = slipway_json("stress", f"{url}/v1/models/theirs:predict", "--max-latency-s", 1e-6)
        assert (code, result["failure"]["code"]) == (1, "too_slow")
    assert slipway_json("stress", url)[0] == 3


def test_a_phrase_over_and_over_is_a_loop_and_a_list_is_not():
    assert (
        gate_on(
            says("Well, the road is long, and the inn is shut. " + "I have seen the village change. " * 3 + "I ha")
        ).fault.code
        is Code.BAD_REPLIES
    )
    assert not is_degenerate(" ".join(f"{n}. The lamp is lit at {n} o'clock." for n in range(1, 7)))


@pytest.mark.parametrize(
    ("kl", "conf", "is_served"),
    [(0.3, {}, False), (0.3, {"profile": "auto"}, False), (0.3, {"profile": "w8a16"}, True), (0.003, {}, True)],
)
def test_a_lossy_build_is_served_only_under_a_profile_that_was_chosen(kl, conf, is_served):
    build = MANIFEST.model_copy(update={"measurements": Measurements(kl=kl, probe="", logprobs=())})
    asked = validate({"model_repo": "a/b"} | conf, Policy()).accepted()
    by_apply, by_resubmit = Entry.of(asked, {}, None).conf, resubmission_conf(asked, {}, Policy(), keep_developer=False)
    for each in (asked, *(validate(conf, Policy()).accepted() for conf in (by_apply, by_resubmit))):
        with nullcontext() if is_served else pytest.raises(SlipwayError, match="give the profile w8a16"):
            check_accuracy(build, each)
