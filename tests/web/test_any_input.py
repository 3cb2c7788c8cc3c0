"""No request gets a 5xx."""

import json
import socket
from urllib.parse import quote, urlsplit

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slipway.chat.images import MAX_REQUEST_BYTES
from slipway.chat.protocol import Conversation
from slipway.ledger.serving import requests
from slipway.submission.model import Submission
from slipway_gateway.records import Record
from tests.support.hub import TOKEN
from tests.support.plugin_site import every_route
from tests.support.serving import eventually

TEXT = st.text(st.characters() | st.sampled_from("\0\ud800%/\n"), max_size=12)
KEYS = (
    st.sampled_from(
        [
            *Submission.model_fields,
            *Conversation.model_fields,
            "sender",
            "message",
            "a",
            "b",
            "count",
            "guests",
            "token",
        ]
    )
    | TEXT
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXT | st.sampled_from([10**400, "a/b", "chatml"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=8,
)
DEEP = [b"[" * depth + b"]" * depth for depth in (200, 5000)]
BODIES = st.dictionaries(KEYS, VALUES, max_size=3).map(json.dumps) | st.binary(max_size=20) | st.sampled_from(DEEP)
FILTERS = ["status", "outcome", "developer", "code", "search", "before", "cursor", "limit"]
QUERIES = st.dictionaries(
    st.sampled_from(
        [
            *FILTERS,
            "since",
            "until",
            "period",
            "format",
            "after",
            "submission",
            "run",
            "a",
            "force",
            "try",
            "evaluation",
            "name",
            "judge",
        ]
    ),
    TEXT | st.integers() | st.sampled_from(["0001-01-01", "9999-12-31", "0001-01-01T00:00+23:59", "..", "csv"]),
    max_size=3,
)


def escaped(value):
    return quote(str(value), safe="", errors="surrogatepass")


# With the names of things that exist, these get past every check of their route.
SOUND_BODIES = {
    "promote": {"submission_id": "resident_v1"},
    "split": {"weights": {"resident_v1": 1}},
    "keys": {"name": "chat"},
    "scale": {"min_replicas": 2},
    "submissions": {"model_repo": "a/b"},
    "hub-token": {"token": TOKEN},
    "vote": {"winner": "a"},
    "eval": {"suite": "chat"},
    "evals": {"input": "a", "expected": "b"},
    "text": {"keep": "disliked"},
    "case": {"suite": "chat"},
    "access": {"open": False},
    "pushes": {"name": "chat", "files": {"config.json": {"size": 1, "parts": ["0" * 64]}}},
    "teams": {"members": ["admin"]},
    "transfer": {"from_owner": "nobody", "to_owner": "admin"},
    "applied": {"scope": {"owners": ["admin"], "names": [], "prunes": False}, "requested_at": "2026-01-01T00:00:00Z"},
    "compare": {"a": "resident_v1", "b": "resident_v1", "count": 1},
}
# The endpoint and the arena have only ever had one submission, and `nobody` owns nothing.
# No text is kept, since only the endpoint's owner may turn that on.
REFUSED_EVEN_SO = {"rollback": 409, "battles": 409, "vote": 404, "transfer": 409, "case": 404, "text": 403}
# No run is carried out here, so nothing is evaluated and no suite is required.
NEEDS_A_RUN = {
    "GET /requests/{request_id}/text": 404,
    "GET /submissions/{submission_id}/evals/cases": 422,
    "DELETE /endpoints/{name}/evals/{suite}": 409,
}


@pytest.mark.parametrize(("method", "path"), every_route())
@pytest.mark.extended
def test_no_request_gets_a_5xx(site, admin, resident, method, path):
    if "arenas" in path:  # One of these routes deletes it.
        admin.post("/slipway/api/arenas/chat", json={}).raise_for_status()
    if "eval" in path:  # One of these routes removes it.
        admin.post("/slipway/api/evals?name=chat", json=SOUND_BODIES["evals"]).raise_for_status()
    if "pushes" in path:
        admin.post("/slipway/api/pushes", json=SOUND_BODIES["pushes"]).raise_for_status()
    if "request" in path:
        requests.record(site.ledger, [Record(None, id="req_0", status=200).as_row()])
    existing = {
        "suite": "chat",
        "submission_id": resident.id,
        "run_id": resident.run_id,
        "battle_id": "battle-0",
        "request_id": "req_0",
        "name": "api.js" if "static" in path else "chat",
    }

    def send(name, body, query):
        names = existing if name is None else dict.fromkeys(existing, escaped(name))
        url = path.format(**names, action="resubmit")
        url += "?" + "&".join(f"{key}={escaped(value)}" for key, value in query.items())
        content = (body or b"0") if method == "POST" else None
        return admin.request(method, url, content=content, headers={"Content-Type": "application/json"})

    @settings(max_examples=30 if method == "POST" else 15)
    @given(st.none() | TEXT, BODIES, QUERIES)
    def check(name, body, query):
        answer = send(name, body, query)
        assert answer.status_code < 500, answer.text
        assert answer.status_code not in (401, 403) or path.endswith("/text")

    verb = path.removesuffix("/{name}").rpartition("/")[2] if method == "POST" else None
    verb = "vote" if "battle_id" in path else verb
    sound = send(None, json.dumps(SOUND_BODIES.get(verb, {})), {})
    refusal = REFUSED_EVEN_SO.get(verb) or NEEDS_A_RUN.get(f"{method} {path.removeprefix('/slipway/api')}")
    assert sound.status_code == refusal if refusal else sound.status_code < 400, sound.text
    check()


def test_an_oversized_chat_gets_413_and_a_client_that_leaves_gets_no_traceback(site, admin, resident):
    nearly = json.dumps({"memory": "x" * (MAX_REQUEST_BYTES - 20)})
    chat = f"/slipway/api/submissions/{resident.id}/chat"
    assert admin.post(chat, content=nearly, headers={"Content-Type": "application/json"}).status_code == 413
    url = urlsplit(site.url)
    eventually(lambda: site.ended[-1][0] == chat, 30)
    for path in (chat, "/slipway/api/validate"):
        site.ended.clear()
        with socket.create_connection((url.hostname, url.port)) as connection:
            headers = f"Host: x\r\nAuthorization: {admin.headers['Authorization']}\r\nContent-Length: 99"
            connection.sendall(f"POST {path} HTTP/1.1\r\n{headers}\r\n\r\n{{".encode())
        eventually(lambda: site.ended, 30)
        assert set(site.ended) == {(path, None)}
