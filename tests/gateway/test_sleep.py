"""Sleeping and waking, with two gateway pods, a cluster in memory and no Airflow running."""

import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slipway.cluster.api import Resource
from slipway.cluster.labels import is_stopped
from slipway.core.dags import SCALE_DAG
from slipway.ledger import reports
from slipway.ledger.accounts import keys
from slipway.ledger.serving.routing_queries import headers_for, publish_config
from slipway.serving.quotas import Reservation
from slipway.serving.sleep import IN_USE_S, ServiceState, Tenancy, next_moves
from slipway.settings import Settings
from tests.support.gateway import Door, answer_well, chat
from tests.support.scheduler import SETTINGS
from tests.support.serving import eventually, serving


def asleep(world):
    services = world.cluster.find(Resource.INFERENCE_SERVICE, {})
    return {each["metadata"]["name"] for each in services if is_stopped(each)}


@contextmanager
def sleepers(world, names, room=9, start_s=0.2, answer=answer_well, **changes):
    for name in names:
        world.deploy(name, min_replicas=0).advance()
    settings = SETTINGS.model_copy(update={"idle_s": 0.3} | changes)
    with (
        patch.object(Settings, "load", lambda: settings),
        serving(answer) as url,
        Door(world.ledger, settings, world.cluster) as door,
    ):
        door.pods = [door.gateway(), door.gateway()]
        door.run_kserve(url, room, start_s)
        key = door.key()
        door.call = lambda name, pod=0: door.post(chat(name), key, pod=door.pods[pod % 2])
        yield door


def test_an_idle_service_sleeps_stays_healthy_and_a_crowd_wakes_it_once(world):
    with sleepers(world, "a", start_s=0.5) as door, ThreadPoolExecutor(20) as pool:
        eventually(lambda: asleep(world), 10, 0.05)
        world.cluster.run_controller()
        assert world.sweep().results["sweep"] == []
        report = reports.submission_report(world.ledger, "a")
        assert (report.status, report.health.ready, report.health.asleep) == ("deployed", True, True)
        door.starts.clear()
        assert {each.status_code for each in pool.map(door.call, ["a"] * 20, range(20))} == {200}
        assert door.starts == ["a"]
        assert eventually(lambda: reports.submission_report(world.ledger, "a").service.wake_s, 10) >= 0.5


@pytest.mark.extended
def test_a_request_that_arrives_as_it_goes_to_sleep_is_answered(world):
    with sleepers(world, "a", start_s=0.05, idle_s=1) as door:
        for number, pause_s in enumerate((1, 1.05, 1.1, 1.15, 1.2)):
            assert door.call("a", number).is_success
            time.sleep(pause_s)
        assert len(door.starts) > 1


@pytest.mark.parametrize(("room", "quota"), [(2, None), (9, 2)], ids=["node", "quota"])
@pytest.mark.extended
def test_with_room_for_two_the_longest_idle_gives_way(world, room, quota):
    with sleepers(world, "abcd", room, idle_s=600, max_gpus=quota) as door:
        eventually(lambda: quota is None or len(asleep(world)) == 2, 10, 0.05)  # They were deployed without it.
        for number, name in enumerate("abcd"):
            time.sleep(IN_USE_S)  # Meanwhile stopped pods go, and both of the gateway's pods hear of the last call.
            assert door.call(name, number).is_success
            assert quota is None or len(asleep(world)) >= 2
        assert asleep(world) == {"a", "b"}


def test_a_wake_that_finds_no_room_gets_503_at_its_deadline_and_only_so_many_wait(world):
    with sleepers(world, "a", room=0, wake_deadline_s=1.5, max_held=2) as door, ThreadPoolExecutor() as pool:
        answers = list(pool.map(door.call, "aaaa"))
    assert {(each.status_code, each.headers["Retry-After"]) for each in answers} == {(503, "5")}
    assert sorted(each.elapsed.total_seconds() > 1.4 for each in answers) == [False, False, True, True]


def test_a_pages_token_wakes_only_the_submission_that_it_names_and_a_services_token_none(world):
    with sleepers(world, "ab") as door:
        eventually(lambda: len(asleep(world)) == 2, 10, 0.05)
        token, path = keys.page_token(world.ledger, "eve", "a"), "/submissions/{}/v1/models/default:predict"
        answers = [door.post({}, token, path.format(name)) for name in "ab"]
        answers.append(door.post({}, token.replace(":a:", ":b:"), path.format("b")))
        answers.append(door.post({}, None, path.format("b"), **headers_for(world.ledger, world.row("b"))))
    assert [each.status_code for each in answers] == [200, 404, 401, 401]


def test_a_crowd_that_was_held_is_answered_though_the_replica_queues_only_a_few(world):
    def answer(exchange):
        if not places.acquire(blocking=False):
            return exchange.reply(429)
        time.sleep(0.02)
        places.release()
        return answer_well(exchange)

    places = threading.Semaphore(4)
    with sleepers(world, "a", start_s=1, answer=answer) as door, ThreadPoolExecutor(100) as pool:
        eventually(lambda: asleep(world), 10, 0.05)
        door.room = 0  # Until all have come, since one that came after the wake would not have been held.
        answers = pool.map(door.call, ["a"] * 100, range(100))
        eventually(lambda: sum(pod.routes._places.requests.total for pod in door.pods) == 100, 50, 0.05)
        door.room = 1
        assert Counter(each.status_code for each in answers) == {200: 100}


@pytest.mark.extended
def test_scaling_to_0_does_not_stop_a_service_that_is_in_use(world):
    with sleepers(world, "a", idle_s=1.5) as door:
        eventually(lambda: asleep(world), 10, 0.05)
        world.trigger(SCALE_DAG, submission_id="a", min_replicas=1).advance()
        eventually(lambda: not asleep(world) and door.call("a").is_success and door.call("a", 1).is_success, 10, 0.05)
        for turn in range(10):
            if turn == 5:
                world.trigger(SCALE_DAG, submission_id="a", min_replicas=0).advance()
            assert door.call("a", turn).is_success
            time.sleep(0.5)
        assert door.starts.count("a") <= 2  # Its first start, and its wake.
        eventually(lambda: asleep(world), 10, 0.05)


def test_sleepers_that_are_busy_keep_their_gpus_from_a_new_run(world):
    world.deploy("big").advance()
    with sleepers(world, "abc", idle_s=600) as door:
        assert all(door.call(name).is_success for name in "abc")
        eventually(lambda: door.count("slipway_calls") >= 3, 10, 0.05)
        (scaling := world.trigger(SCALE_DAG, submission_id="big", min_replicas=3)).advance()
        assert reports.run_report(world.ledger, scaling.run_id).failure.code == "no_capacity"


def test_the_gateway_follows_airflows_quota_and_stops_even_a_busy_sleeper_to_hold_it(world):
    with sleepers(world, "ab", idle_s=600, wake_deadline_s=0.2) as door:
        eventually(lambda: all(door.call(name).is_success for name in "ab"), 10, 0.05)
        publish_config(world.ledger, door.settings.model_copy(update={"max_gpus_per_developer": 1}))
        eventually(lambda: [door.call(name) for name in "ab"] and asleep(world), 10, 0.05)


@st.composite
def service_states(draw):
    services = []
    for name in "abcdef"[: draw(st.integers(0, 6))]:
        asked = draw(
            st.lists(st.tuples(st.sampled_from("xy"), st.integers(1, 2), st.booleans()), min_size=1, max_size=2)
        )
        own = tuple(Reservation(f"{name}{place}", name, *each) for place, each in enumerate(asked))
        flags = [draw(st.booleans()) for _ in range(3)]
        idle_s, is_wanted = draw(st.sampled_from([0, 5, 50, 5000])), draw(st.booleans())
        busy = frozenset(each.submission_id for each in own if is_wanted or not idle_s)
        services.append(
            ServiceState(name, Tenancy(all(each.may_sleep for each in own), own), *flags, idle_s, is_wanted, busy)
        )
    return services


@settings(max_examples=400)
@given(service_states(), st.integers(0, 6), st.integers(0, 4), st.booleans())
def test_no_wake_passes_a_quota_and_what_is_in_use_is_stopped_only_to_hold_one(services, most, each_may, coming):
    def gpus(awake, developer=None):
        """For a developer: of what they keep awake, or have to themselves."""

        def counts(service, each):
            is_alone = len({other.developer for other in service.tenancy.reservations}) == 1
            return each.developer == developer and (
                is_alone or not each.may_sleep or each.submission_id in service.busy
            )

        return sum(
            max((each.gpus for each in one.tenancy.reservations if not developer or counts(one, each)), default=0)
            for one in awake
        )

    config = Settings.model_construct(max_gpus=most, max_gpus_per_developer=each_may, idle_s=900)
    sleep, wake = next_moves(services, config, room_is_coming=coming)
    before = [each for each in services if not each.is_stopped]
    after = [each for each in services if each.name in wake or (each in before and each.name not in sleep)]
    was_over = gpus(before) > most or max(gpus(before, each) for each in "xy") > each_may
    assert gpus(after) <= most or not any(each.tenancy.may_sleep for each in after)
    for each in services:
        if each.name in sleep:
            assert each.tenancy.may_sleep
            assert was_over or (each.idle_s > 0 and not each.is_wanted)
        if each.name in wake:
            assert each.is_wanted or not each.tenancy.may_sleep
            assert gpus(after) <= most
            assert all(gpus(after, developer) <= each_may for developer in "xy" if gpus([each], developer))
