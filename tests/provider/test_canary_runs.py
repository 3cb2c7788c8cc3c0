"""Canaries as runs, with real gateway pods in front of stub replicas."""

from itertools import count

import pytest

from slipway.core.dags import ENDPOINT_DAG
from slipway.ledger import reports
from slipway.ledger.serving import endpoint_queries
from slipway.serving.access import SUBMISSION
from slipway.settings import Settings
from tests.support.gateway import Door, chat
from tests.support.scheduler import SETTINGS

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
    assert "answers failed, against 0 of" in found.message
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
