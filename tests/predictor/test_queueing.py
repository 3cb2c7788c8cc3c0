"""No caller starves another, and nobody is let in to wait for too long."""

import heapq
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slipway.core.errors import RefusalError
from slipway.serving.service import QueueLimits
from slipway_predictor.http.queueing import Admission, Turns
from slipway_predictor.http.workers import Workers


def test_a_caller_gets_its_share_of_a_queue_that_another_has_filled():
    admission = Admission(4)
    with ExitStack() as held:
        for caller in ["greedy"] * 4 + ["other"] * 2:
            held.enter_context(admission.taking(1, caller))
        for caller in ("greedy", "other"):
            with pytest.raises(RefusalError, match="queue is full"):
                held.enter_context(admission.taking(1, caller))
    assert admission.taken == 0


def test_callers_take_turns():
    turns, order = Turns(1), ""
    waiting = [turns.join(caller) for caller in "-aaaabb"]
    while waiting:
        [inside] = (turn for turn in waiting if turn.has_entered.is_set())
        turns.begin(inside)
        turns.leave(inside)
        waiting.remove(inside)
        order += inside.caller
    assert order == "-ababaa"


def test_a_newcomer_is_numbered_ahead_of_a_backlog_inside_the_engine_and_starves_nobody():
    turns = Turns(256)
    backlog = [turns.join("greedy") for _ in range(200)]
    for turn in backlog[:50]:
        turns.begin(turn)
    newcomers = [turns.join("other") for _ in range(3)]
    assert [turn.number for turn in newcomers] == [turn.number for turn in backlog[50:53]]


@given(st.integers(1, 4), st.lists(st.tuples(st.sampled_from(["join", "begin", "leave"]), st.integers(0, 9))))
def test_whatever_comes_and_goes_the_engine_is_full_or_nobody_waits(at_once, steps):
    turns, present = Turns(at_once), []
    for action, number in steps:
        if action == "join" or not present:
            present.append(turns.join(number % 3))
        elif action == "leave":
            turns.leave(present.pop(number % len(present)))
        elif (turn := present[number % len(present)]).has_entered.is_set() and not turn.has_begun:
            turns.begin(turn)
        assert sum(turn.has_entered.is_set() for turn in present) == min(at_once, len(present))
        assert (turns.open, turns.wait_s(0) >= 0) == (len(present), True)


def overload(at_once, room, job_s):
    """Twice as many come as can be served, for ten minutes. The engine runs `room` of the jobs that it is given."""
    now, workers = SimpleNamespace(s=0), Workers(at_once, QueueLimits())
    workers.turns = turns = Turns(at_once, lambda: now.s)
    waiting, ending, waits, gap_s = [], [], [], job_s / room / 2

    def start_what_fits():
        while len(ending) < room and waiting and waiting[0].has_entered.is_set():
            turns.begin(turn := waiting.pop(0))
            waits.append(now.s - turn.joined_at)
            heapq.heappush(ending, (now.s + job_s, turn.number, turn))

    for arrival in range(int(600 / gap_s)):
        while ending and ending[0][0] <= arrival * gap_s:
            now.s, _, turn = heapq.heappop(ending)
            turns.leave(turn)
            start_what_fits()
        now.s = arrival * gap_s
        try:
            workers.check_wait("app")
        except RefusalError:
            continue
        waiting.append(turns.join("app"))
        start_what_fits()
    return waits


@pytest.mark.parametrize(
    ("at_once", "room", "job_s"),
    [(1, 1, 0.2), (1, 1, 8), (64, 64, 10), (256, 8, 5)],
    ids=["quick, one at a time", "slow, one at a time", "a full batch", "a full cache"],
)
def test_under_overload_requests_wait_about_as_long_as_they_may_and_the_engine_never_idles(at_once, room, job_s):
    waits = overload(at_once, room, job_s)
    assert 0.7 * QueueLimits().wait_s < max(waits) < 1.4 * QueueLimits().wait_s
    assert len(waits) >= 0.98 * 600 * room / job_s


def test_a_caller_with_few_requests_gets_in_however_long_the_wait():
    workers = Workers(1, QueueLimits(wait_s=0, always_admitted=2))
    for caller in ("greedy", "greedy", "other"):
        workers.check_wait(caller)
        workers.turns.join(caller)
    with pytest.raises(RefusalError, match=r"it would wait \d+ s") as raised:
        workers.check_wait("greedy")
    assert raised.value.status == 429
