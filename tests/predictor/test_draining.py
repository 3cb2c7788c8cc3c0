from types import SimpleNamespace

import httpx
import pytest
from fastapi import FastAPI

from slipway_predictor.http.draining import Draining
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


def test_a_connection_that_is_kept_alive_is_closed_after_ten_seconds_so_that_it_follows_a_promotion(server):
    assert [closes(server, at) for at in (100, 109, 111, 112)] == [False, False, True, False]


def test_after_a_signal_it_answers_until_requests_stop_coming_and_probes_do_not_count(server):
    closes(server, 100)
    server.draining.begin()
    assert [(closes(server, at), server.draining.is_over) for at in (101, 102.5)] == [(True, False)] * 2
    closes(server, 105, "GET")
    assert server.draining.is_over


def test_an_idle_server_stops_at_once_and_a_busy_one_after_ten_seconds(server):
    assert not server.draining.is_over
    server.draining.begin()
    assert server.draining.is_over
    assert [(closes(server, at), server.draining.is_over)[1] for at in (109, 110.5)] == [False, True]
