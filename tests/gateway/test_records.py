"""The record of requests and the access log, whatever becomes of a request or the ledger."""

import json
import logging
import time
from datetime import timedelta

import pytest
from sqlalchemy import text

from slipway.accounts.rights import Rights
from slipway.ledger.serving import requests
from slipway.serving.access import Tally
from slipway.serving.requests import RequestFilters
from slipway.serving.routing import Route
from slipway_gateway import records
from slipway_gateway.records import Record
from tests.support.gateway import answer_well, chat, request_head
from tests.support.serving import eventually

ADMIN = Rights("admin", frozenset(["admin"]), is_admin=True, manages_all=True)
TRACE = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01"


def recorded(ledger, count):
    def read():
        found = requests.list_requests(ledger, RequestFilters(), ADMIN)
        return found[::-1] if len(found) >= count else None

    return eventually(read, 30, 0.05)


def test_refusals_and_broken_streams_are_failures_and_a_stranger_is_only_logged(door, caplog):
    def breaking(exchange):
        exchange.begin(200, 999, {"Content-Type": "text/event-stream"})
        exchange.wfile.write(b"data: {}\n\n")
        exchange.hang_up()

    caplog.set_level(logging.INFO, records.access_log.name)
    key = door.key()
    assert door.post(chat("chat")).status_code == 401
    assert [door.post(chat(model), key).status_code for model in ("nothing", "chat")] == [404, 503]
    door.stub("one", breaking)
    with pytest.raises(Exception, match=r"peer closed|reset"):
        door.post(chat("chat", stream=True), key)
    found = [(each.status, each.endpoint, each.submission_id) for each in recorded(door.ledger, 3)]
    assert found == [(404, None, None), (503, "chat", None), (502, "chat", "one")]

    def logged():
        lines = [
            line for each in caplog.records if each.name == records.access_log.name for line in each.message.split("\n")
        ]
        return [json.loads(line)["status"] for line in lines]

    eventually(lambda: logged() == [401, 404, 503, 502], 10)
    points = requests.traffic(door.ledger, "chat", timedelta(hours=1))
    assert {(each.submission_id, each.failed_share) for each in points} == {("", 1), ("one", 1)}


def test_a_caller_who_leaves_is_recorded_with_what_was_written_for_them(door):
    def slowly(exchange):
        if "/tallies/" in exchange.path:
            time.sleep(1.5)
            exchange.begin(200, len(tally := str(Tally(7, 2))))
            exchange.wfile.write(tally.encode())
        else:
            asked.append(True)
            exchange.rfile.read(1)  # Until the gateway hangs up.

    asked, body = [], json.dumps(chat("chat")).encode()
    door.stub("one", slowly)
    caller = door.connect(request_head(door.key(), len(body)) + body)
    eventually(lambda: asked, 20, 0.02)
    caller.close()
    [found] = recorded(door.ledger, 1)
    assert (found.status, found.submission_id, found.input_tokens, found.output_tokens) == (499, "one", 7, 2)


def test_only_a_sound_traceparent_is_passed_on(door):
    passed, key = [], door.key()
    door.stub("one", lambda exchange: (passed.append(exchange.headers["traceparent"]), answer_well(exchange)))
    for given in (TRACE, "a user's text"):
        door.post(chat("chat"), key, traceparent=given).raise_for_status()
    assert passed == [TRACE, None]


def test_callers_are_answered_while_the_record_cannot_be_written_and_it_catches_up(door):
    door.stub("one")
    key = door.key()
    with door.ledger.writing_own_rows() as db:
        db.execute(text("LOCK TABLE slipway_requests"))
        ids = [door.post(chat("chat"), key).raise_for_status().headers["x-request-id"]]
        waiting = text("SELECT count(*) FROM pg_locks WHERE NOT granted AND relation = 'slipway_requests'::regclass")
        eventually(lambda: db.scalar(waiting), 20, 0.05)
        ids += [door.post(chat("chat"), key).raise_for_status().headers["x-request-id"] for _ in range(20)]
    assert [each.id for each in recorded(door.ledger, 21)] == ids


def test_a_repeated_batch_counts_once_and_the_record_is_held_to_a_week_and_a_number(door):
    route = Route("chat", "ada", None, {}, is_endpoint=True)
    ages_s = (8 * 86_400, 0.3, 0.2, 0.1)
    rows = [Record(None, at=time.time() - age, route=route, status=200, first_byte_s=2).as_row() for age in ages_s]
    for _ in range(2):
        requests.record(door.ledger, rows)
    points = requests.traffic(door.ledger, "chat", timedelta(hours=1))
    assert (sum(each.per_minute for each in points), points[0].first_byte_s) == (3, 2)
    requests.trim(door.ledger, 100)
    assert door.count("slipway_requests") == 3
    requests.trim(door.ledger, 2)
    assert [each.id for each in recorded(door.ledger, 2)] == [row["id"] for row in rows[2:]]
