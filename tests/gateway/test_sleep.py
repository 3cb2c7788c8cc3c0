"""Sleeping and waking, with two gateway pods, a cluster in memory and no Airflow running."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slipway.cluster.api import Resource
from slipway.cluster.labels import is_stopped
from slipway.ledger import reports
from slipway.ledger.serving.service_tokens import headers_for
from slipway.serving.sleep import IN_USE_S, Standing, Tenancy, next_moves
from slipway.settings import Settings
from tests.support.gateway import Door, answer_well, chat
from tests.support.scheduler import SETTINGS
from tests.support.serving import eventually, serving


def asleep(world):
    services = world.cluster.find(Resource.INFERENCE_SERVICE, {})
    return {each["metadata"]["name"] for each in services if is_stopped(each)}


@contextmanager
def sleepers(world, names, room=9, start_s=0.2, **changes):
    for name in names:
        world.deploy(name, min_replicas=0).advance()
    settings = SETTINGS.model_copy(update={"idle_s": 0.3} | changes)
    with serving(answer_well) as url, Door(world.ledger, settings, world.cluster) as door:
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


def test_a_request_that_arrives_as_it_goes_to_sleep_is_answered(world):
    with sleepers(world, "a", start_s=0.05, idle_s=1) as door:
        for number, pause_s in enumerate((1, 1.05, 1.1, 1.15, 1.2)):
            assert door.call("a", number).is_success
            time.sleep(pause_s)
        assert len(door.starts) > 1


@pytest.mark.parametrize(("room", "quota"), [(2, None), (9, 2)], ids=["node", "quota"])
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


def test_airflows_token_wakes_only_its_own_service(world):
    with sleepers(world, "ab") as door:
        eventually(lambda: len(asleep(world)) == 2, 10, 0.05)
        headers = headers_for(world.ledger, world.row("a"))
        answers = [door.post({}, None, f"/submissions/{name}/v1/models/default:predict", **headers) for name in "ab"]
    assert [each.status_code for each in answers] == [200, 401]


STANDINGS = st.lists(
    st.tuples(
        st.builds(Tenancy, st.booleans(), st.dictionaries(st.sampled_from("xy"), st.integers(1, 2), min_size=1)),
        *(st.booleans(),) * 3,
        st.sampled_from([0, 5, 50, 5000]),
        st.booleans(),
    ),
    max_size=6,
).map(lambda rows: [Standing(str(number), *row) for number, row in enumerate(rows)])


@given(STANDINGS, st.integers(0, 6), st.integers(0, 4), st.booleans())
def test_only_what_is_idle_and_may_sleep_is_stopped_and_no_wake_passes_a_quota(services, most, each_may, coming):
    settings = Settings.model_construct(max_gpus=most, max_gpus_per_developer=each_may, idle_s=900)
    sleep, wake = next_moves(services, settings, room_is_coming=coming)
    for each in services:
        if each.name in sleep:
            assert (each.tenancy.may_sleep, each.is_wanted, each.idle_s > 0) == (True, False, True)
        if each.name in wake:
            awake = [other for other in services if other.name in wake or not (other.is_stopped or other.name in sleep)]
            assert each.is_wanted or not each.tenancy.may_sleep
            assert sum(max(other.tenancy.gpus.values()) for other in awake) <= most
