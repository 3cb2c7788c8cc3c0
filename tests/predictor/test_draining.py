from types import SimpleNamespace

import httpx
import pytest
from fastapi import FastAPI

from slipway_predictor.http.server import Draining
from tests.support.serving import serving_app


@pytest.fixture
def server():
    (app := FastAPI()).api_route("/", methods=["GET", "POST"])(lambda: "fine")
    server = SimpleNamespace(now=100)
    server.draining = Draining(app, lambda: server.now)
    with serving_app(server.draining) as url, httpx.Client(base_url=url) as server.http:
        yield server


def closes(server, at, method="POST"):
    server.now = at
    return server.http.request(method, "/").raise_for_status().headers.get("Connection") == "close"


def test_until_a_signal_it_keeps_connections_alive(server):
    assert [closes(server, at) for at in (100, 1000)] == [False, False]


def test_after_a_signal_it_answers_until_requests_stop_coming_and_probes_do_not_count(server):
    server.draining.begin()
    assert [(closes(server, at), server.draining.is_over) for at in (104, 105.5)] == [(True, False)] * 2
    closes(server, 108, "GET")
    assert server.draining.is_over


@pytest.mark.parametrize(("method", "last_s"), [("GET", 5), ("POST", 10)], ids=["idle", "busy"])
def test_an_idle_server_goes_on_while_its_service_may_still_lead_to_it_and_a_busy_one_longer(server, method, last_s):
    assert not server.draining.is_over
    server.draining.begin()
    over = [(closes(server, 100 + last_s + late, method), server.draining.is_over)[1] for late in (-0.5, 0.5)]
    assert over == [False, True]
