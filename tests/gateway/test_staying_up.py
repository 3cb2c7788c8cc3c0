"""Crowds of idle, slow and keyless callers, frozen replicas, a silent ledger, and the pod's own end."""

import asyncio
import json
import resource
import select
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from types import SimpleNamespace

import aiohttp
import httpx
import pytest
from aiohttp.base_protocol import BaseProtocol

from slipway.ledger.accounts import keys
from slipway.ledger.database import Ledger
from slipway_gateway import balancer, connections, routing_table, server
from slipway_gateway.sleep import Demand
from tests.support.commands import checked
from tests.support.gateway import Door, answer_well, chat, request_head
from tests.support.ledger import PORTAL, SETTINGS, change_endpoint
from tests.support.refusals import refused_with
from tests.support.serving import eventually

MIB = 2**20


def status_on(connection):
    return int(connection.recv(4096).split()[1])


def is_closed(connection, within_s=10):
    with suppress(ConnectionError):
        return bool(select.select([connection], [], [], within_s)[0]) and not connection.recv(1)
    return True


def test_a_caller_without_a_key_is_refused_before_its_body(door):
    assert status_on(door.connect(request_head("wrong", MIB))) == 401
    assert status_on(door.connect(request_head("wrong", MIB, "Expect: 100-continue"))) == 401
    assert door.post(chat("chat", "x" * (MIB - 100))).status_code == 401


def test_a_large_body_is_not_taken_for_headers_when_its_handler_begins_late(door, monkeypatch):
    async def late(server, request, handle=connections.Server._handle):
        await asyncio.sleep(0.1)
        return await handle(server, request)

    monkeypatch.setattr(connections.Server, "_handle", late)
    door.stub("one")
    assert door.post(chat("chat", "word " * 100_000), door.key(), pod=door.gateway()).is_success


@pytest.mark.parametrize("has_key", [True, False], ids=["with a key", "beside an open endpoint"])
def test_slow_bodies_take_bounded_memory_and_keep_out_no_ordinary_request(door, monkeypatch, has_key):
    monkeypatch.setattr(connections, "_MOST_BODY_BYTES", 8 * MIB)
    change_endpoint(door.ledger, "promote", "free", "one", open=True)
    door.stub("one")
    key, other = door.key() if has_key else None, door.key("other")
    assert door.post(chat("chat"), other).is_success
    slow = [door.connect(request_head(key, MIB) + b" " * (MIB - 1)) for _ in range(20)]
    eventually(lambda: len(select.select(slow, [], [], 0)[0]) >= 15, 20, 0.05)
    assert {status_on(each) for each in select.select(slow, [], [], 0)[0]} == {429}
    assert door.post(chat("free"), key).is_success
    assert door.post(chat("chat", "x" * (MIB // 2)), other).is_success


def test_a_caller_who_leaves_between_two_reads_of_its_body_is_no_failure_of_the_gateway():
    async def read():
        protocol = BaseProtocol(loop := asyncio.get_running_loop())  # It has no connection.
        request = SimpleNamespace(content_length=9, headers={}, transport=protocol.transport)
        request.content = aiohttp.StreamReader(protocol, 2**16, loop=loop)
        with connections.Places().taking(None, 2) as place:
            await place.read_body(request)

    with refused_with(499):
        asyncio.run(read())


def test_it_raises_its_limit_of_open_files():
    script = "from resource import *; from slipway.pod_main import raise_file_limit; raise_file_limit()"
    limit = checked("prlimit", "--nofile=1024:", sys.executable, "-c", f"{script}; print(getrlimit(RLIMIT_NOFILE)[0])")
    assert int(limit) == resource.getrlimit(resource.RLIMIT_NOFILE)[1]


def test_connections_that_send_nothing_or_endless_headers_are_closed_and_others_stay(door, monkeypatch):
    monkeypatch.setattr(connections, "_SILENT_S", 0.5)
    health = b"GET /health HTTP/1.1\r\nHost: x\r\n"
    silent, kept, endless = door.connect(), door.connect(health + b"\r\n"), door.connect(health + b"\r\n")
    assert status_on(kept) == status_on(endless) == 200
    with suppress(ConnectionError):
        endless.sendall(health + b"".join(b"H%d: %s\r\n" % (n, b"x" * 8000) for n in range(100)))
    assert (is_closed(silent), is_closed(endless), is_closed(kept, 0.1)) == (True, True, False)


def test_idle_connections_give_way_to_a_caller_and_that_is_logged(door, monkeypatch, caplog):
    monkeypatch.setattr(connections, "_MOST_CONNECTIONS", 20)
    with Door(door.ledger) as small:
        small.gateway()
        small.stub("one")
        crowd = [small.connect() for _ in range(60)]
        assert httpx.post(
            f"{small.first.url}/v1/chat/completions",
            json=chat("one"),
            headers={"Authorization": f"Bearer {small.key()}"},
        ).is_success
        assert sum(is_closed(each, 0) for each in crowd) >= 40
        eventually(lambda: "unused connections" in caplog.text, 10)


def test_answers_have_openais_headers_and_a_caller_who_asks_is_told_to_continue(door):
    def streaming(exchange):
        exchange.begin(200, len(event := b"data: {}\n\n"), {"Content-Type": "text/event-stream"})
        exchange.wfile.write(event)

    door.stub("one")
    door.stub("two", streaming)
    key = door.key(requests_per_minute=3, tokens_per_minute=100)
    answers = [door.post(chat(model), key) for model in ("one", "two", "one", "one")]
    assert [(each.status_code, each.headers["x-ratelimit-remaining-requests"]) for each in answers] == [
        *((200, "2"), (200, "1"), (200, "0"), (429, "0"))
    ]
    last = answers[-1].headers
    assert (last["x-ratelimit-limit-tokens"], last["x-ratelimit-remaining-tokens"]) == ("100", "80")
    assert 50 < int(last["x-ratelimit-reset-requests"].removesuffix("s")) <= 61
    assert len({each.headers["x-request-id"] for each in (*answers, door.post(chat("one")))}) == 5

    body = json.dumps(chat("one")).encode()
    asking = door.connect(request_head(door.key("free"), len(body), "Expect: 100-continue"))
    assert status_on(asking) == 100
    asking.sendall(body)
    assert status_on(asking) == 200


def test_callers_leave_a_frozen_replica_and_not_one_that_is_only_slow(door, monkeypatch):
    def slowly(exchange):
        time.sleep(3 * (exchange.command == "POST"))
        asked.append(exchange.command)
        answer_well(exchange)

    monkeypatch.setattr(balancer, "_SUSPECT_AFTER_S", 0.2)
    monkeypatch.setattr(balancer, "_PROBE_S", 1)
    asked, key = [], door.key()
    with socket.create_server(("127.0.0.1", 0)) as frozen, ThreadPoolExecutor(24) as pool:  # Only its kernel answers.
        door.replica("one", f"http://127.0.0.1:{frozen.getsockname()[1]}")
        door.stub("one")
        for _ in range(2):
            door.stub("two", slowly)
        answers = pool.map(lambda n: door.post(chat(("one", "two")[n % 2], str(n)), key), range(24))
        assert ({each.status_code for each in answers}, asked.count("POST")) == ({200}, 12)


@pytest.mark.parametrize("weights", [{"one": 1}, {"one": 1, "two": 1}])
def test_a_request_that_crashes_replicas_reaches_only_three(door, weights):
    def crash(exchange):
        reached.append(exchange.headers["Slipway-Submission"])
        exchange.hang_up()

    reached = []
    for name in ("one", "two") * 4:
        door.stub(name, crash)
    change_endpoint(door.ledger, "split", "chat", weights=weights)
    assert (door.post(chat("chat"), door.key()).status_code, len(reached), set(reached)) == (503, 3, set(weights))


def test_the_pod_ends_if_one_of_its_tasks_dies(door, monkeypatch):
    monkeypatch.setattr(Demand, "take_unsent", lambda _: 1 / 0)
    eventually(lambda: hasattr(door.first, "error"), 20, 0.05)
    assert vars(door.first).pop("error").subgroup(ZeroDivisionError)
    with pytest.raises(httpx.TransportError):
        door.http.get(f"{door.first.url}/health")


def test_a_stream_that_outlasts_the_drain_is_cut_once_that_is_over_and_is_counted(door, monkeypatch):
    def endless(exchange):
        if exchange.command == "GET":
            return exchange.reply(404)
        exchange.begin(200, 10**6, {"Content-Type": "text/event-stream"})
        exchange.wfile.write(b"data: {}\n\n")
        return over.wait()

    monkeypatch.setattr(server, "_DRAIN_S", 3)
    over, body = threading.Event(), json.dumps(chat("one")).encode()
    door.callback(over.set)
    door.stub("one", endless)
    assert status_on(door.connect(request_head(door.key(), len(body)) + body)) == 200
    began = time.monotonic()
    door.first.stop()
    assert (3 <= time.monotonic() - began < 6, door.count("slipway_tokens")) == (True, 1)


@contextmanager
def failover_proxy(port):
    """Yields its port, and a function after which the connections so far stay open and carry nothing."""

    def relay():
        while not over.is_set():
            for ready in select.select([listener, *peers], [], [], 0.02)[0]:
                if ready is listener:
                    near, far = map(
                        sockets.enter_context, (listener.accept()[0], socket.create_connection(("127.0.0.1", port)))
                    )
                    peers.update({near: far, far: near})
                elif peer := peers.get(ready):
                    with suppress(ConnectionError):
                        if data := ready.recv(65536):
                            peer.sendall(data)
                            continue
                    for each in (ready, peer):
                        peers.pop(each, None)
                        each.close()

    peers, over = {}, threading.Event()
    with socket.create_server(("127.0.0.1", 0)) as listener, ExitStack() as sockets:
        (thread := threading.Thread(target=relay)).start()
        try:
            yield listener.getsockname()[1], peers.clear
        finally:
            over.set()
            thread.join()


@pytest.mark.extended
def test_a_key_that_is_revoked_after_a_silent_failover_stops_working(door, monkeypatch):
    monkeypatch.setattr(routing_table, "_PATIENCE_S", 1)
    url, key = door.ledger.engine.url, door.key()
    with failover_proxy(url.port) as (port, fail_over), Door(Ledger(url.set(port=port))) as behind:
        behind.gateway()
        behind.replica("one", door.stub("one"))
        assert behind.post(chat("one"), key).is_success
        fail_over()
        keys.revoke(door.ledger, PORTAL, PORTAL, "app", SETTINGS)
        eventually(lambda: behind.post(chat("one"), key).status_code == 401, 20)
