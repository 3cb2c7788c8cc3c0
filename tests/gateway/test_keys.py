"""Who gets in."""

import logging
import socket
import time
from datetime import UTC, datetime, timedelta

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sqlalchemy import select

from slipway.accounts.keys import digest_of
from slipway.core.errors import RefusalError
from slipway.ledger.accounts import keys
from slipway.ledger.tables import Base
from slipway.serving.access import SUBMISSION, TOKEN
from slipway.serving.routing import Grant, Route, RoutingTable
from slipway_gateway.addresses import read_address
from slipway_gateway.auth import admit, grant_of
from tests.support import ledger as runs
from tests.support.gateway import answer_well, chat
from tests.support.ledger import PORTAL, SETTINGS, change_endpoint
from tests.support.refusals import refused_with
from tests.support.serving import eventually

V1 = {"instances": ["Hi"]}
NOW = datetime.now(UTC)


@pytest.mark.parametrize(
    ("path", "body", "host"),
    [
        ("/v1/chat/completions", chat("chat"), "gateway"),
        ("/openai/v1/completions", {"model": "one"}, "gateway"),
        ("/v1/responses", {"model": "one"}, "gateway"),
        ("/v1/models/chat:predict", V1, "gateway"),
        ("/submissions/one/v1/models/default:stream", V1, "gateway"),
        ("/endpoints/chat/openai/v1/chat/completions", chat("default"), "gateway"),
        ("/v1/models/default:predict", V1, "chat-endpoint.slipway.svc"),
    ],
)
def test_each_address_needs_a_key_that_opens_its_model(door, path, body, host):
    door.stub("one")
    given = None, "wrong", door.key("narrow", models=["two"]), door.key(owner="eve"), door.key()
    answers = [door.post(body, key, path, Host=host) for key in given]
    assert [each.status_code for each in answers] == [401, 401, 404, 404, 200]
    assert answers[-1].headers[SUBMISSION] == "one"


def test_a_model_outside_the_scope_looks_like_one_that_does_not_exist(door):
    key = door.key(models=["two", "six"])
    assert door.post(chat("one"), key).text.replace("one", "six") == door.post(chat("six"), key).text.replace(
        "one", "six"
    )
    listed = door.http.get(f"{door.first.url}/v1/models", headers={"Authorization": f"Bearer {key}"}).json()
    assert ([each["id"] for each in listed["data"]], listed["models"]) == (["two"], ["two"])
    assert door.http.get(f"{door.first.url}/v1/models").status_code == 401


def test_a_key_stops_when_it_is_revoked_or_expires(door):
    door.stub("one")
    revoked, expiring = door.key("revoked"), door.key("expiring", expires="2s")
    assert [door.post(chat("chat"), key).status_code for key in (revoked, expiring)] == [200, 200]
    with refused_with(403):
        keys.revoke(door.ledger, "eve", PORTAL, "revoked", SETTINGS)
    keys.revoke(door.ledger, PORTAL, PORTAL, "revoked", SETTINGS)
    for key in (revoked, expiring):
        eventually(lambda key=key: door.post(chat("chat"), key).status_code == 401, timeout_s=10)


def test_nobody_makes_a_key_for_anothers_model_or_for_a_name_that_another_takes_later(door):
    for model in ("one", "chat"):
        with refused_with(403, match="not yours"):
            door.key(owner="eve", models=[model])
    waiting = door.key(owner="eve", models=["later"])
    with refused_with(409, match="already"):
        door.key(owner="eve")
    runs.deploy(door.ledger, runs.admit(door.ledger, submission_id="later"))
    door.stub("later")
    assert [door.post(chat("later"), key).status_code for key in (waiting, door.key())] == [404, 200]


def test_an_admins_key_opens_anothers_model_by_name_but_not_one_that_took_the_name_later():
    key = Grant(1, frozenset({"root"}), ("chat",), NOW, None, None, None, manages_all=True)
    assert [key.opens(Route("chat", "eve", NOW + timedelta(days=days), {})) for days in (-1, 1)] == [True, False]


def test_a_call_that_is_tried_again_does_not_go_to_a_new_owners_endpoint_of_that_name(door):
    def change_hands(exchange):
        change_endpoint(door.ledger, "delete", "chat")
        change_endpoint(door.ledger, "promote", "chat", "eves", user="eve")
        exchange.hang_up()

    runs.deploy(door.ledger, runs.admit(door.ledger, user="eve", submission_id="eves"))
    door.stub("eves")
    door.stub("one", change_hands)
    assert door.post(chat("chat"), door.key()).status_code == 503


def test_an_open_endpoint_needs_no_key_and_opens_nothing_else(door):
    for name in ("one", "two"):
        door.stub(name)
    change_endpoint(door.ledger, "promote", "chat", "one", open=True)
    change_endpoint(door.ledger, "promote", "chat", "two")
    assert [door.post(chat(model), "made-up").status_code for model in ("chat", "one", "two")] == [200, 401, 401]
    change_endpoint(door.ledger, "delete", "chat")
    change_endpoint(door.ledger, "promote", "chat", "one")
    eventually(lambda: door.post(chat("chat")).status_code == 401, timeout_s=10)


def test_a_caller_cannot_choose_the_headers_that_a_predictor_trusts(door):
    seen = []
    door.stub("one", lambda exchange: (seen.append(exchange.headers), answer_well(exchange)))
    assert door.post(chat("chat"), door.key(), **{SUBMISSION: "two", TOKEN: "mine", "Cookie": "a"}).is_success
    assert (seen[0][SUBMISSION], seen[0]["Authorization"], seen[0]["Cookie"]) == ("one", None, None)
    assert door.post({"process": "x", "windows": {}}, path="/peers/spent", **{TOKEN: seen[0][TOKEN]}).status_code == 401


def test_no_key_and_no_text_is_in_any_log_row_or_metric(door, caplog):
    caplog.set_level(logging.DEBUG)
    door.stub("one")
    key, text = door.key(), "Quillon's secret"
    for body in (chat("chat", text, user=text), chat(text), chat("two", text), text):
        door.post(body, key)
    with socket.create_connection(("127.0.0.1", httpx.URL(door.first.url).port)) as malformed:
        malformed.sendall(f"POST /v1/completions HTTP/1.1\r\nAuthorization : Bearer {key}\r\n\r\n{text}".encode())
        assert b" 400 " in malformed.recv(100)
    metrics = door.http.get(f"{door.first.url}/metrics").text
    door.first.stop()
    with door.ledger.reading() as db:
        rows = str([db.execute(select(table)).all() for table in Base.metadata.sorted_tables])
    assert (digest_of(key) in rows, 'status="200"} 1.0' in metrics) == (True, True)
    assert [each for each in (key, key[-20:], "Quillon") if each in rows + metrics + caplog.text] == []


NAMES = st.sampled_from(["a", "A", "a_v1", "a-v1", "ab", "default", "a.b", "b"])
USERS = st.sampled_from(["ada", "Ada", "eve"])
TIMES = st.sampled_from([NOW - timedelta(days=2), NOW - timedelta(days=1), NOW + timedelta(days=1)])
PIECES = st.sampled_from(["/submissions/", "/endpoints/", "/v1/models/", "/..", "/", "%2F", "\n", ":predict", "?"])
PATHS = st.one_of(
    st.builds("/{}/{}/v1/models/{}:predict".format, st.sampled_from(["submissions", "endpoints"]), NAMES, NAMES),
    st.builds("/v1/models/{}:predict".format, NAMES),
    st.just("/v1/chat/completions"),
    st.lists(PIECES | NAMES | st.just("/v1/chat/completions"), max_size=6).map("".join),
)


@settings(max_examples=500)
@given(
    st.dictionaries(NAMES, st.tuples(USERS, TIMES)),
    st.dictionaries(NAMES, st.tuples(USERS, TIMES, st.booleans())),
    st.tuples(USERS, st.none() | st.lists(NAMES).map(tuple), TIMES, st.none() | TIMES),
    st.sampled_from(["Bearer key", "bearer  key ", "Bearer", "Bearer ke", "key", f"Bearer {digest_of('key')}", ""]),
    st.tuples(PATHS, NAMES.map("{}-endpoint.slipway.svc".format) | st.just("gateway"), NAMES),
)
def test_whatever_is_asked_a_call_gets_only_to_what_is_open_owned_or_named(submissions, endpoints, key, sent, asked):
    (owner, models, made, expires), (path, host, model) = key, asked
    table = RoutingTable.empty()._replace(
        grants={
            digest_of("key"): Grant(
                1, frozenset([owner]), models, made, expires, None, None, manages_all=owner == "Ada"
            )
        },
        submissions={name: Route(name, *rest, {name: 1}) for name, rest in submissions.items()},
        endpoints={name: Route(name, by, at, {"x": 1}, is_open) for name, (by, at, is_open) in endpoints.items()},
    )
    if not (address := read_address(path, host, {})):
        return
    assert ".." not in address.upstream
    try:
        route = admit(table, grant_of(table, sent), address, address.named or model)
    except RefusalError:
        return
    if not route.is_open:
        assert sent.split() in (["Bearer", "key"], ["bearer", "key"])
        assert expires is None or expires.timestamp() > time.time()
        assert route.owner == owner or (owner == "Ada" and route.since <= made)
        assert route.owner == owner if models is None else route.name in models
