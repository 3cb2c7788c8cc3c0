"""Counts and limits, with a real predictor behind the gateway where tokens matter."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta

import httpx
import openai
import psycopg
import pytest
from hypothesis import given
from hypothesis import strategies as st

from slipway.accounts.usage import Period
from slipway.ledger.accounts import usage_queries
from slipway.ledger.accounts.teams import read_rights
from slipway.ledger.serving.routing_queries import token_of
from slipway.ledger.tables import now
from slipway.serving.access import TOKEN, token_digest
from slipway.serving.routing import Grant
from slipway.serving.service import QueueLimits
from slipway_gateway.limits import Limits
from slipway_predictor.http.server import app_for, guarded
from tests.support.gateway import chat
from tests.support.ledger import PORTAL, SETTINGS
from tests.support.predicting import spec_of, torch_predictor
from tests.support.serving import eventually, serving_app


def counted(door):
    today = now().date()
    rows = usage_queries.tokens(
        door.ledger,
        read_rights(door.ledger, PORTAL, SETTINGS),
        today - timedelta(days=1),
        today + timedelta(days=1),
        Period.MONTH,
        None,
    )
    return {(row.key, row.model): (row.requests, row.input_tokens, row.output_tokens) for row in rows}


@pytest.fixture
def predictor(door, tiny_llama):
    spec = spec_of(max_input_tokens=96, max_output_tokens=400, best_of=1, stopping_words=())
    spec = spec.model_copy(update={"service": "one"})
    app = app_for(torch_predictor(tiny_llama, spec), spec, 1, QueueLimits(places=8))
    with serving_app(guarded(app, token_digest(token_of(door.ledger, "one")))) as url:
        yield door.replica("one", url)


def test_a_pods_own_port_answers_only_its_own_token(door, predictor):
    paths = [f"{prefix}/{route}" for prefix in ("/v1", "/openai/v1") for route in ("chat/completions", "models")]
    for headers in ({}, {"Authorization": f"Bearer {door.key()}"}, {TOKEN: token_of(door.ledger, "two")}):
        for path in (*paths, "/v1/models/default:predict", "/tallies/x", "/health/../v1/completions"):
            assert door.http.post(predictor + path, json=chat("default"), headers=headers).status_code == 401
    assert door.http.get(f"{predictor}/health").is_success


def test_counted_tokens_are_the_sum_of_the_answers_usage(door, predictor):
    key = door.key()
    client, asked = openai.OpenAI(base_url=f"{door.first.url}/v1", api_key=key), chat("chat", max_tokens=5)
    usages = [
        client.chat.completions.create(**asked).usage,
        client.chat.completions.create(**asked, n=3).usage,
        [*client.chat.completions.create(**asked, stream=True, stream_options={"include_usage": True})][-1].usage,
        client.completions.create(model="chat", prompt=["Once", "Twice upon"], max_tokens=4).usage,
    ]
    pairs = [(each.prompt_tokens, each.completion_tokens) for each in usages]
    with client.responses.stream(model="chat", input="Hi", max_output_tokens=16) as stream:
        usage = [*stream][-1].response.usage
        pairs.append((usage.input_tokens, usage.output_tokens))
    body = {"instances": ["Once"], "parameters": {"max_output_tokens": 3}}
    [prediction] = door.post(body, key, "/v1/models/chat:predict").json()["predictions"]
    pairs.append((prediction["input_tokens"], prediction["output_tokens"]))
    silent = door.post(chat("one", max_tokens=5, stream=True, ignore_eos=True), key)  # It asks for no usage.
    assert ("Tally" in silent.text, silent.text.endswith("data: [DONE]\n\n")) == (False, True)
    assert door.post(chat("chat", temperature=-1), key).status_code == 400
    door.first.stop()
    expected = (6, *map(sum, zip(*pairs, strict=True)))
    assert counted(door) == {("app", "chat"): expected, ("app", "one"): (1, pairs[0][0], 5)}


def test_a_caller_who_hangs_up_pays_for_what_was_made_until_then(door, predictor):
    body, headers = chat("one", stream=True, ignore_eos=True), {"Authorization": f"Bearer {door.key()}"}
    with httpx.stream("POST", f"{door.first.url}/v1/chat/completions", json=body, headers=headers) as answer:
        events = (json.loads(line[6:]) for line in answer.iter_lines() if line)
        next(each for each in events if each["choices"][0]["delta"].get("content"))
    [(requests, input_tokens, output_tokens)] = eventually(lambda: counted(door), 30).values()
    assert (requests, input_tokens > 0, 0 < output_tokens < 400) == (1, True, True)


@contextmanager
def unreachable(ledger):
    """As if Postgres were stopped, which other tests are using."""
    url, name = ledger.engine.url.set(drivername="postgresql", database="postgres"), ledger.engine.url.database
    with psycopg.connect(url.render_as_string(hide_password=False), autocommit=True) as server:
        server.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS false")
        server.execute("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = %s", [name])
        yield
        server.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS true")


def test_without_the_ledger_models_answer_keys_hold_and_the_counts_follow(door, caplog):
    door.stub("one")
    key = door.key(requests_per_minute=4)
    assert door.post(chat("chat"), key).is_success
    with unreachable(door.ledger):
        eventually(lambda: "last routing table" in caplog.text, 30)
        statuses = [door.post(chat("chat"), each).status_code for each in (None, "wrong", *[key] * 4)]
        threading.Event().wait(1.2)  # A write fails.
    assert statuses == [401, 401, 200, 200, 200, 429]
    eventually(lambda: counted(door) == {("app", "chat"): (4, 28, 12)}, 30)


def test_limits_hold_across_two_pods_and_one_that_starts_later(door):
    door.stub("one")
    pods, limited = [door.first, door.gateway()], door.key("limited", requests_per_minute=40)
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda n: door.post(chat("chat"), limited, pod=pods[n % 2]), range(120)))
    refused = [each for each in answers if not each.is_success]
    assert 38 <= len(answers) - len(refused) <= 44
    assert {(each.status_code, 0 < int(each.headers["Retry-After"]) <= 61) for each in refused} == {(429, True)}
    third = door.gateway()
    # At most 20 tries, so the third pod cannot reach the limit of 40 by what it counts itself.
    eventually(lambda: door.post(chat("chat"), limited, pod=third).status_code == 429, 10, every_s=0.5)

    by_tokens = door.key("tokens", tokens_per_minute=30)
    assert [door.post(chat("chat"), by_tokens).status_code for _ in range(4)] == [200, 200, 200, 429]
    threading.Event().wait(1)
    assert door.post(chat("chat"), by_tokens, pod=third).status_code == 429
    assert door.post(chat("chat"), door.key("other")).is_success


@given(st.integers(1, 5), st.lists(st.floats(0, 40), min_size=1, max_size=40))
def test_no_minute_has_more_than_the_limit_and_a_caller_who_waits_as_told_gets_in(limit, gaps):
    limits, grant, at, admitted = Limits(), Grant(1, frozenset(["ada"]), None, now(), None, limit, None), 1000.0, []
    for gap in gaps:
        at += gap
        at += limits.wait_s(grant, at)
        assert limits.wait_s(grant, at) == 0
        limits.spend(grant, at, requests=1)
        admitted.append(at)
    assert all(later - earlier > 60 for earlier, later in zip(admitted, admitted[limit:], strict=False))
