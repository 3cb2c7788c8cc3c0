"""Which submission and which replica answer, and what happens when they fail."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from slipway.chat.images import MAX_REQUEST_BYTES
from slipway.ledger.serving import sightings
from slipway.ledger.submissions import submission_queries
from slipway.ledger.tables import now
from slipway.serving.access import SUBMISSION
from slipway_gateway.balancer import by_load, by_weight, conversation_of
from slipway_sandbox.home import free_port
from tests.support.gateway import Door, answer_well, chat
from tests.support.ledger import SETTINGS, change_endpoint
from tests.support.serving import eventually, serving

JSON = st.recursive(
    st.none() | st.integers() | st.sampled_from(["user", "Hi"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["role", "content", "chat_history"]), inner, max_size=3)
    ),
)


def split(door, **weights):
    change_endpoint(door.ledger, "split", "chat", weights=weights)
    eventually(lambda: door.first.routes._routing.current.endpoints["chat"].weights == weights, every_s=0.02)


def test_a_split_follows_its_weights_and_keeps_a_conversation_or_a_user_on_one_side(door):
    def side(*said, **more):
        return door.post(chat("chat", *said, **more), key).headers[SUBMISSION]

    key = door.key()
    for name in ("one", "two"):
        door.stub(name)
    split(door, one=80, two=20)
    first = [side(f"Hi {n}") for n in range(200)]
    assert first.count("two") == pytest.approx(40, abs=15)
    assert [side(f"Hi {n}", "Hello", "More") for n in range(50)] == first[:50]
    assert {len({side(f"Hi {n}", user=f"user {user}") for n in range(5)}) for user in range(10)} == {1}


def test_raising_a_weight_moves_conversations_only_towards_it():
    moves = Counter(
        tuple(by_weight({"old": 100 - weight, "new": weight}, str(n).encode())[0] for weight in (10, 25))
        for n in range(5000)
    )
    expected = {("old", "old"): 3750, ("old", "new"): 750, ("new", "new"): 500}
    assert moves == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize(
    ("first", "later"),
    [
        (chat("m", "Hi"), chat("m", "Hi", "Hello", "More")),
        ({"input": "Hi"}, {"input": [{"role": "user", "content": "Hi"}, {"type": "function_call"}]}),
        ({"prompt": "a" * 600}, {"prompt": "a" * 600 + "b"}),
        (
            {"instances": [{"chat_history": [{"message": "Hi"}]}]},
            {"instances": [{"chat_history": [{"message": "Hi"}, {}]}]},
        ),
    ],
)
def test_the_turns_of_a_conversation_are_recognised_in_each_protocol(first, later):
    assert conversation_of(first) == conversation_of(later) != conversation_of(chat("m", "Another"))


@given(st.dictionaries(st.sampled_from(["messages", "input", "prompt", "instances", "text", "instructions"]), JSON))
def test_any_body_has_a_conversation(body):
    assert len(conversation_of(body)) == 16


def test_a_conversation_leaves_its_replica_only_while_that_is_overloaded():
    own, other = by_load(["a", "b"], b"talk", {}, 2)
    assert [by_load(["a", "b"], b"talk", {own: busy, other: 1}, 2)[0] for busy in (3, 12)] == [own, other]
    assert [by_load(["a", "b"], b"talk", {own: busy, other: 20}, 256)[0] for busy in (255, 256)] == [own, other]


def headers_and_no_event(exchange):
    exchange.begin(200, 100, {"Content-Type": "text/event-stream"})
    exchange.hang_up()


@pytest.mark.parametrize(
    "fault",
    [
        None,
        lambda exchange: exchange.hang_up(),
        headers_and_no_event,
        *(lambda exchange, status=status: exchange.reply(status) for status in (401, 429, 500, 503)),
    ],
)
def test_a_replica_that_fails_before_its_first_byte_loses_no_request(door, fault):
    def break_a_replica(name):
        return door.stub(name, fault) if fault else door.replica(name, f"http://127.0.0.1:{free_port()}")

    key = door.key()
    for name in ("one", "two"):
        break_a_replica(name)
    door.stub("one")
    split(door, one=50, two=50)
    answers = [door.post(chat("chat", f"Hi {n}"), key) for n in range(12)]
    assert {(each.status_code, each.headers[SUBMISSION]) for each in answers} == {(200, "one")}
    assert door.post(chat("two"), key).status_code in (429, 500, 503)


def test_a_refusal_is_not_tried_again_and_a_model_without_replicas_says_when_to_come_back(door):
    key, tries = door.key(), []
    for _ in range(2):
        door.stub("one", lambda exchange: tries.append(exchange.reply(400, {"error": "Too long."})))
    assert (door.post(chat("one"), key).json(), len(tries) <= 1) == ({"error": "Too long."}, True)
    answer = door.post(chat("two"), key)
    assert (answer.status_code, answer.headers["Retry-After"]) == (503, "5")


def test_a_stream_that_breaks_off_does_not_pass_for_a_whole_one(door):
    def breaking(exchange):
        exchange.begin(200, 100, {"Content-Type": "text/event-stream"})
        exchange.wfile.write(b"data: {}\n\n")
        has_begun.wait()
        exchange.hang_up()

    has_begun, headers = threading.Event(), {"Authorization": f"Bearer {door.key()}"}
    door.stub("one", breaking)
    with door.http.stream("POST", f"{door.first.url}/v1/responses", json={"model": "one"}, headers=headers) as answer:
        has_begun.set()
        with pytest.raises(httpx.TransportError):
            answer.read()


def test_under_knative_a_call_goes_to_the_services_own_address(door):
    settings = SETTINGS.model_copy(update={"deployment_mode": "Knative"})
    with serving(answer_well) as url, Door(door.ledger, settings) as other:
        seen = sightings.Sighting(submission_queries.submission_row(door.ledger, "one").service, 1, None, url)
        sightings.record_services(door.ledger, [seen], now())
        other.gateway()
        other.stub("one")
        assert other.post(chat("chat"), other.key()).json() == {"port": httpx.URL(url).port}


def test_one_key_cannot_take_all_of_a_pods_places(door):
    def slowly(exchange):
        arrived.append(exchange)
        release.wait()
        answer_well(exchange)

    arrived, release = [], threading.Event()
    with Door(door.ledger, SETTINGS.model_copy(update={"gateway_max_open": 4})) as small, ThreadPoolExecutor() as pool:
        small.callback(release.set)
        small.gateway()
        small.stub("one", slowly)
        small.stub("two")
        greedy, other = small.key("greedy"), small.key("other")
        waiting = [pool.submit(small.post, chat("one"), greedy) for _ in range(2)]
        eventually(lambda: len(arrived) == 2, every_s=0.02)
        statuses = [small.post(chat("two"), key).status_code for key in (greedy, other)]
        release.set()
        assert [*statuses, *(each.result().status_code for each in waiting)] == [429, 200, 200, 200]


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "said"),
    [
        ("POST", "/v1/chat/completions", b"{", 400, "Invalid JSON"),
        ("POST", "/v1/chat/completions", b"[" * 100_000, 400, "Invalid JSON"),
        ("POST", "/v1/chat/completions", b'{"model": 1}', 400, "Name an endpoint"),
        ("POST", "/v1/chat/completions", b" " * (MAX_REQUEST_BYTES + 1), 413, "Send less"),
        ("GET", "/v1/chat/completions", b"", 405, "Use POST"),
        ("GET", "/submissions/one/tallies/x", b"", 404, "under /v1"),
    ],
    ids=range(6),
)
def test_a_bad_request_is_told_what_to_do(door, method, path, body, status, said):
    headers = {"Authorization": f"Bearer {door.key()}"}
    answer = door.http.request(method, door.first.url + path, content=body, headers=headers)
    assert (answer.status_code, said in answer.text) == (status, True)


def test_a_body_may_be_large_only_by_its_images(door):
    seen, key, large = [], door.key(), "data:image/png;base64," + "A" * (8 * MAX_REQUEST_BYTES)
    door.stub("one", lambda exchange: seen.append(len(exchange.body)) or answer_well(exchange))
    assert door.post(chat("chat", [{"type": "image_url", "image_url": {"url": large}}]), key).status_code == 200
    assert door.post(chat("chat", large), key).status_code == 413
    assert [size > len(large) for size in seen] == [True]
