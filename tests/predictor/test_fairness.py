"""No caller starves another."""

import threading
from contextlib import ExitStack
from functools import partial

import pytest

from slipway.core.errors import RefusalError
from slipway_predictor.http.workers import Admission, Turns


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
    turns, order, release = Turns(1), [], threading.Event()
    turns.submit("first", release.wait)
    jobs = [turns.submit(caller, partial(order.append, caller)) for caller in "aaaabb"]
    release.set()
    for job in jobs:
        job.result()
    assert "".join(order) == "ababaa"
