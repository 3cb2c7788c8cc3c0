"""Canaries as runs, with real gateway pods in front of stub replicas."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import count

import httpx
import pytest

from slipway.core.dags import ENDPOINT_DAG
from slipway.ledger import reports
from slipway.ledger.serving import endpoint_queries
from slipway.serving.access import SUBMISSION
from slipway.settings import Settings
from slipway_gateway import canaries as gateway_canaries
from slipway_gateway.balancer import by_weight, user_of
from tests.support.gateway import Door, answer_well, chat
from tests.support.scheduler import SETTINGS
from tests.support.serving import eventually

QUICK = {"canary_steps": (25, 50), "canary_step_requests": 15, "canary_step_s": 0}


@pytest.fixture
def configure(world, monkeypatch):
    def configure(**changes):
        monkeypatch.setattr(Settings, "load", lambda: SETTINGS.model_copy(update=QUICK | changes))

    configure()
    world.deploy("old", endpoint="chat").advance()
    world.deploy("new").advance()
    return configure


@pytest.fixture
def door(world, configure):
    with Door(world.ledger) as made:
        made.gateway()
        made.stub("old")
        yield made


def canary(world):
    (run := world.trigger(ENDPOINT_DAG, endpoint="chat", action="canary", submission_id="new")).advance()
    return run


def endpoint(world):
    return endpoint_queries.endpoint_detail(world.ledger, "chat")


def failure(world, run):
    return reports.run_report(world.ledger, run.run_id).failure


def call_until_the_end(door, world, run):
    """The answers, and the candidate's weights in turn."""
    key, answers, weights, numbers = door.key(), [], [], count()
    while run.state == "running":
        weights.append(endpoint(world).weights.get("new"))
        answers += [door.post(chat("chat", f"Hi {next(numbers)}"), key) for _ in range(10)]
        run.advance(1)
    return answers, [each for each in dict.fromkeys(weights) if each not in (None, 100)]


def test_a_sound_candidate_rises_in_steps_and_is_promoted(world, door):
    door.stub("new")
    answers, weights = call_until_the_end(door, world, run := canary(world))
    found = endpoint(world)
    assert (run.state, weights, found.weights, found.previous) == ("success", [25, 50], {"new": 100}, "old")
    assert {(each.status_code, each.headers[SUBMISSION]) for each in answers} == {(200, "old"), (200, "new")}
    assert (found.canary.state, found.canary.totals.candidate.requests >= 30) == ("promoted", True)


def test_a_candidate_whose_pods_die_loses_no_request_and_goes_back_with_the_evidence(world, door):
    door.stub("new", lambda exchange: exchange.hang_up())
    answers, _ = call_until_the_end(door, world, run := canary(world))
    assert {(each.status_code, each.headers[SUBMISSION]) for each in answers} == {(200, "old")}
    found = failure(world, run)
    assert (run.state, found.code, found.owner) == ("failed", "canary_worse", "submitter")
    assert "conversations had a request that failed, against 0 of" in found.message
    assert (endpoint(world).weights, endpoint(world).previous, world.status("new")) == ({"old": 100}, None, "deployed")
    assert [each.message for each in reports.submission_report(world.ledger, "new").warnings] == [found.message]


def test_too_little_traffic_by_the_deadline_promotes_nothing(world, configure):
    configure(canary_deadline_s=0.01)
    run = canary(world)
    world.finish()
    assert (failure(world, run).code, endpoint(world).weights) == ("canary_inconclusive", {"old": 100})


def test_a_canary_whose_run_dies_is_undone_by_the_sweeper(world, configure):
    run = canary(world)
    assert (world.sweep().results["sweep"], endpoint(world).weights) == ([], {"old": 75, "new": 25})
    run.state = "failed"
    assert len(world.sweep().results["sweep"]) == 1
    assert (endpoint(world).weights, endpoint(world).canary.state) == ({"old": 100}, "cancelled")


def test_a_rollback_ends_a_canary_and_the_candidate_cannot_be_ended_meanwhile(world, configure):
    run = canary(world)
    (ending := world.end("new")).advance()
    (rollback := world.trigger(ENDPOINT_DAG, endpoint="chat", action="rollback")).advance()
    world.finish()
    assert (ending.state, rollback.state, failure(world, run).code) == ("failed", "success", "cancelled")
    assert endpoint(world).weights == {"old": 100}


def test_a_submission_can_ask_for_its_own_canary(world, configure):
    for name, where in (("third", "chat"), ("first", "new-endpoint")):
        (deploying := world.deploy(name, endpoint=where, rollout="canary")).advance()
        assert deploying.state == "success"
    [started] = world.running
    started.advance()
    assert endpoint(world).weights == {"old": 75, "third": 25}
    assert endpoint_queries.endpoint_detail(world.ledger, "new-endpoint").weights == {"first": 100}


def refusing(*words):
    def answer(exchange):
        is_refused = any(word.encode() in exchange.body for word in words)
        return exchange.reply(400, {"error": {"message": "No."}}) if is_refused else answer_well(exchange)

    return answer


@pytest.mark.parametrize("streams", [False, True], ids=["before its first byte", "in its stream"])
@pytest.mark.extended
def test_a_candidate_whose_callers_give_up_is_rolled_back(world, door, streams):
    def running_on(exchange):
        if exchange.command == "GET" or next(numbers) % 3:
            return answer_well(exchange)
        if streams:
            exchange.begin(200, 10**6, {"Content-Type": "text/event-stream"})
            exchange.wfile.write(b"data: {}\n\n")
        return over.wait()

    def call(number):
        with suppress(httpx.TimeoutException):
            door.http.post(
                f"{door.first.url}/v1/chat/completions", json=chat("chat", str(number)), headers=key, timeout=1.5
            )

    over, numbers, key = threading.Event(), count(), {"Authorization": f"Bearer {door.key()}"}
    door.callback(over.set)
    door.stub("new", running_on)
    run = canary(world)
    eventually(lambda: door.first.routes._routing.current.endpoints["chat"].canary, 10, 0.02)
    with ThreadPoolExecutor(20) as pool:
        list(pool.map(call, range(200)))
    door.first.stop()
    run.advance()
    assert ("hung or was given up" in failure(world, run).message, endpoint(world).weights) == (True, {"old": 100})
    assert endpoint(world).canary.totals.candidate.failed >= 5


def test_a_request_that_hangs_counts_even_while_its_caller_waits(world, door, monkeypatch):
    monkeypatch.setattr(gateway_canaries, "_HUNG_S", 0.5)
    over, key = threading.Event(), door.key()
    door.stub("new", lambda exchange: (exchange.command == "GET" or over.wait(), answer_well(exchange)))
    run = canary(world)
    eventually(lambda: door.first.routes._routing.current.endpoints["chat"].canary, 10, 0.02)
    with ThreadPoolExecutor(80) as pool, ExitStack() as at_the_end:
        at_the_end.callback(over.set)
        pool.map(lambda number: door.post(chat("chat", str(number)), key), range(80))
        eventually(lambda: run.advance() or run.state == "failed", 30)
    assert "hung" in failure(world, run).message


@pytest.mark.parametrize("refused", [("long",), ("long", "7")], ids=["equal", "refuses honest prompts too"])
@pytest.mark.parametrize("side", ["old", "new"])
@pytest.mark.extended
def test_one_client_that_repeats_what_both_sides_refuse_decides_nothing(world, configure, side, refused):
    configure(canary_steps=(50,), canary_step_requests=60)
    with Door(world.ledger) as door:
        door.stub("old", refusing("long"))
        door.stub("new", refusing(*refused))
        run, key = canary(world), door.key()
        door.gateway()
        user = next(
            str(n) for n in count(10**6) if by_weight({"old": 50, "new": 50}, user_of({"user": str(n)}))[0] == side
        )
        for number in range(200):
            assert door.post(chat("chat", f"Hi {number}"), key).is_success
            assert door.post(chat("chat", "long", user=user), key).status_code == 400
    run.advance()
    assert endpoint(world).canary.state == ("worse" if "7" in refused else "promoted")


def test_one_user_is_one_piece_of_evidence_however_often_it_fails(world, door):
    door.stub("new", lambda exchange: exchange.reply(500))
    run, key = canary(world), door.key()
    user = next(str(n) for n in count() if by_weight({"old": 75, "new": 25}, user_of({"user": str(n)}))[0] == "new")
    for number in range(50):
        door.post(chat("chat", str(number), user=user), key)
    door.first.stop()
    run.advance()
    totals = endpoint(world).canary.totals.candidate
    assert (run.state, totals.requests, totals.conversations, totals.failed) == ("running", 50, 1, 1)


def test_the_gateway_ends_a_canary_at_its_deadline_while_airflow_is_down(world, door, configure):
    configure(canary_deadline_s=3)
    door.stub("new")
    run, key = canary(world), door.key()

    def sides():
        return {door.post(chat("chat", str(number)), key).headers[SUBMISSION] for number in range(70)}

    assert sides() == {"old", "new"}
    eventually(lambda: sides() == {"old"}, 20)
    run.advance()
    assert failure(world, run).code == "canary_inconclusive"


def test_a_sweep_keeps_an_ended_canarys_totals_and_deletes_its_conversations(world, door):
    door.stub("new")
    call_until_the_end(door, world, canary(world))
    door.first.stop()
    before = endpoint(world).canary
    world.sweep()
    after = endpoint(world).canary
    assert (after.points, after.totals.candidate) == (before.points, before.totals.candidate)
    assert (before.totals.candidate.conversations >= 30, door.count("slipway_canary_conversations")) == (True, 0)
