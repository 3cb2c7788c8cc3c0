"""No request gets a 5xx, and no run is left without a verdict."""

import json
import socket
from urllib.parse import quote, urlsplit

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slipway.chat.protocol import MAX_REQUEST_BYTES, Conversation
from slipway.core.dags import DEPLOY_DAG, TEARDOWN_DAG
from slipway.submission.model import Submission
from slipway.web.app import ROUTERS
from tests.support.crowd import admin_http
from tests.support.serving import eventually

TEXT = st.text(st.characters() | st.sampled_from("\0\ud800%/\n"), max_size=12)
KEYS = (
    st.sampled_from([*Submission.model_fields, *Conversation.model_fields, "sender", "message", "a", "b", "count"])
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
    st.sampled_from([*FILTERS, "since", "until", "period", "format", "after", "submission", "run", "a", "force"]),
    TEXT | st.integers() | st.sampled_from(["0001-01-01", "9999-12-31", "0001-01-01T00:00+23:59", "..", "csv"]),
    max_size=3,
)
ROUTES = [(method, route.path) for router in ROUTERS for route in router.routes for method in route.methods]


def escaped(value):
    return quote(str(value), safe="", errors="surrogatepass")


@pytest.fixture
def http(stack):
    with admin_http(stack) as client:
        yield client


@pytest.mark.parametrize(("method", "path"), ROUTES)
def test_no_request_gets_a_5xx(http, resident, method, path):
    @settings(max_examples=30 if method == "POST" else 15)
    @given(st.just(resident.id) | TEXT, BODIES, QUERIES)
    def check(name, body, query):
        # An unknown field makes sure that a resubmit is refused, after all the others have been looked at.
        body = (
            body.replace("{", '{"unknown": 1, ', 1).replace(", }", "}")
            if path.endswith(("{action}", "/submissions")) and isinstance(body, str)
            else body
        )
        name = "unknown" if name == resident.id and path.endswith(("logs", "scale")) else name  # These would succeed.
        url = path.format(submission_id=escaped(name), run_id=escaped(name), name=escaped(name), action="resubmit")
        url += "?" + "&".join(f"{key}={escaped(value)}" for key, value in query.items())
        content = (body or b"0") if method == "POST" else None
        answer = http.request(method, f"/slipway{url}", content=content, headers={"Content-Type": "application/json"})
        assert answer.status_code < 500, answer.text

    check()


def test_an_oversized_chat_gets_413_and_a_client_that_leaves_gets_no_traceback(stack, http, resident):
    nearly = json.dumps({"memory": "x" * (MAX_REQUEST_BYTES - 20)})
    chat = f"/slipway/api/submissions/{resident.id}/chat"
    assert http.post(chat, content=nearly, headers={"Content-Type": "application/json"}).status_code == 413
    log, url = stack.home.path / "logs/api-server.log", urlsplit(stack.url)
    start = len(log.read_text(errors="replace"))
    for path in (chat, "/slipway/api/validate"):
        with socket.create_connection((url.hostname, url.port)) as connection:
            headers = f"Host: x\r\nAuthorization: {http.headers['Authorization']}\r\nContent-Length: 99"
            connection.sendall(f"POST {path} HTTP/1.1\r\n{headers}\r\n\r\n{{".encode())
        eventually(lambda path=path: path in log.read_text(errors="replace")[start:], 30)
    assert "Traceback" not in log.read_text(errors="replace")[start:]


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 1


def test_a_conf_that_airflow_cannot_hand_to_a_task_has_a_verdict(stack):
    confs = [{"top_k": 10**30}, {"timestamp": -(10**400)}, nested(200)]
    runs = [stack.trigger(DEPLOY_DAG, model_repo="a/b", **conf) for conf in confs]
    runs.append(stack.trigger(TEARDOWN_DAG, submission_id="any", count=10**30))
    for run in runs:
        report = eventually(lambda run=run: (found := stack.client.run_report(run.run_id)).failure and found)
        stack.on_run("PATCH", run, body={"state": "failed"})  # Each of its tasks would fail to start, three times.
        assert (report.status, report.failure.code) == ("failed", "invalid_submission")
