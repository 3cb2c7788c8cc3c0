"""The plugin's routes and pages, and the command that uses them."""

import os
import re
import subprocess

import httpx
import pytest

from slipway.client import Action, Client, Conversation, SlipwayError
from tests.support.cases import ROOT, case
from tests.support.commands import run, slipway_json
from tests.support.serving import serving

API = "/slipway/api"


def token_of(stack, user):
    login = {"username": user, "password": stack.home.secret(f"airflow_{user}")}
    return httpx.post(f"{stack.url}/auth/token", json=login, timeout=60).json()["access_token"]


def http_as(stack, user):
    return httpx.Client(base_url=stack.url, headers={"Authorization": f"Bearer {token_of(stack, user)}"}, timeout=60)


@pytest.fixture
def admin(stack):
    with http_as(stack, "admin") as http:
        yield http


def every_route():
    from slipway.web import pages, routes

    paths = [
        (method, route.path)
        for router in (routes.router, pages.router)
        for route in router.routes
        for method in route.methods
    ]
    for method, path in [*paths, ("GET", "/api/openapi.json")]:
        for action in Action if "{action}" in path else [None]:
            yield (
                method,
                "/slipway" + path.format(submission_id="resident_v1", run_id="x", name="pages.css", action=action),
            )


def test_every_route_refuses_anonymous_and_forged_callers(stack, resident):
    routes = list(every_route())
    assert len(routes) >= 16
    for method, path in routes:
        for headers, status in (({}, 401), ({"Authorization": "Bearer forged"}, 403)):
            answer = httpx.request(method, stack.url + path, json={}, headers=headers | {"X-Slipway-Request": "1"})
            assert answer.status_code == status, path
            assert resident.repo.name not in answer.text


def test_a_read_only_user_can_read_and_change_nothing(stack, resident):
    runs = stack.airflow("GET", "dags/~/dagRuns")["total_entries"]
    with http_as(stack, "viewer") as viewer:
        assert viewer.get(f"{API}/submissions/{resident.id}").json()["status"] == "deployed"
        assert "data-action" not in viewer.get(f"/slipway/submissions/{resident.id}").text
        assert {viewer.post(f"{API}/submissions/{resident.id}/{action}").status_code for action in Action} == {403}
    assert stack.airflow("GET", "dags/~/dagRuns")["total_entries"] == runs


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 403),
        ({"Authorization": "Basic eDp5"}, 403),
        ({"X-Slipway-Request": "1", "Sec-Fetch-Site": "cross-site"}, 403),
        ({"X-Slipway-Request": "1", "Sec-Fetch-Site": "same-origin"}, 409),
    ],
)
def test_a_cookie_changes_something_only_from_our_own_pages(stack, resident, headers, status):
    cookie = {"Cookie": f"_token={token_of(stack, 'admin')}"}
    assert (
        httpx.post(f"{stack.url}{API}/submissions/{resident.id}/redeploy", headers=cookie | headers).status_code
        == status
    )


def test_a_report_is_found_by_submission_by_run_and_in_the_list(admin, resident):
    report = admin.get(f"{API}/submissions/{resident.id}").json()
    assert admin.get(f"{API}/runs/{report['run_id']}").json() == report
    listed = admin.get(
        f"{API}/submissions", params={"developer": "dev_resident", "search": "RESIDENT_V1", "code": ""}
    ).json()
    assert resident.id in [row["submission_id"] for row in listed["submissions"]]


def test_validate_previews_the_prompt_and_the_documents_describe_the_api(admin):
    assert (
        admin.post(f"{API}/validate", json=case("chatml"))
        .json()["prompt_preview"]
        .endswith("<|im_start|>assistant\nMara:")
    )
    assert admin.post(f"{API}/validate", json=case("bad-placeholder")).json()["ok"] is False
    assert admin.get(f"{API}/schema").json()["required"] == ["model_repo"]
    assert "/api/submissions/{submission_id}/chat" in admin.get(f"{API}/openapi.json").json()["paths"]


@pytest.mark.parametrize(
    ("method", "path", "body", "status"),
    [
        ("GET", "/submissions/nothing", None, 404),
        ("GET", "/submissions/a%00b", None, 404),
        ("GET", "/runs/nothing", None, 404),
        ("GET", "/submissions?status=odd", None, 422),
        ("POST", "/submissions/resident_v1/chat", {"url": "http://127.0.0.1:1"}, 422),
        ("POST", "/submissions/resident_v1/resubmit", {"best_of": 0}, 422),
        ("POST", "/submissions/resident_v1/retry", None, 409),
        ("POST", "/validate", {"x": "x" * 2**20}, 413),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_gets_a_code_a_cause_and_a_remedy(admin, resident, method, path, body, status):
    answer = admin.request(method, API + path, json=body)
    assert (answer.status_code, answer.json().keys()) == (status, {"code", "message", "remedy"})


def test_html_and_terminal_escapes_are_shown_as_text(stack, admin, resident, tidy):
    html, escape = "<img src=x onerror=alert(1)>", "\x1b[2J[bold]"
    refused = stack.end(stack.client.submit({"model_repo": "a/b", html + escape: 1}))
    kept = stack.end(
        stack.client.submit(
            {
                "model_repo": "a/b",
                "model_name": html,
                "developer_uid": html,
                "bot_template": html + escape,
                "stopping_words": [f"{html}{escape},"],
            }
        )
    )

    def garbage(exchange):
        said = {"model_output": html + escape, "model_input": "", "reward_input": None, "candidates": []}
        exchange.reply(200, {"predictions": [said]})

    for path in ("", f"runs/{refused.run_id}", f"submissions/{kept.submission_id}", f"?search={html}", f"runs/{html}"):
        page = admin.get(f"/slipway/{path}")
        assert ("&lt;img src=x" in page.text, "<img" in page.text, "\x1b" in page.text) == (True, False, False), path
        assert "default-src 'self'" in page.headers["Content-Security-Policy"]
    env = {"SLIPWAY_HOME": str(stack.home.path)}
    with serving(garbage) as url, stack.readdressed(resident.id, url):
        commands = [("status", refused.run_id), ("logs", refused.run_id), ("chat", resident.id, "Hi")]
        shown = [run("slipway", *command, env=env).stdout for command in commands]
    for text in shown:
        assert (html + "\\x1b[2J[bold]" in text, "\x1b" in text) == (True, False)


def test_a_chat_streams_and_one_with_an_older_predictor_comes_whole(stack, resident):
    def older(exchange):
        said = {"model_output": "Hi\u2028there", "model_input": "", "reward_input": None, "candidates": []}
        exchange.reply(200 if exchange.path.endswith(":predict") else 405, {"predictions": [said]})

    def dying(exchange):
        exchange.begin(200, 999, {"Content-Type": "text/event-stream"})
        exchange.wfile.write(b'data: {"text": "Hi"}\n\n')
        exchange.hang_up()

    def chat():
        parts.clear()
        return stack.client.stream_chat(resident.id, Conversation(), parts.append)

    parts = []
    assert chat().model_output == "".join(parts)
    with serving(older) as url, stack.readdressed(resident.id, url):
        assert [chat().model_output] == parts == ["Hi\u2028there"]
    with serving(dying) as url, stack.readdressed(resident.id, url):
        for _ in range(70):  # More than may be open at once, so each must give its slot back.
            with pytest.raises(SlipwayError, match="ended before"):
                chat()
    assert parts == ["Hi"]


def test_a_run_id_submits_once_and_the_client_renews_its_token(stack):
    with Client(stack.url, "admin", stack.home.secret("airflow_admin"), token="expired") as client:
        first = client.submit({"model_repo": ""}, run_id="once")
        assert client.run_report("once").run_id == "once"
        assert client.submit({"model_repo": ""}, run_id="once") == first
        with pytest.raises(SlipwayError, match="another submission"):
            client.submit({"model_repo": "a/b"}, run_id="once")
        assert not client.wait(first).succeeded


def test_commands_find_the_sandbox_and_print_one_json_value(stack, resident):
    env = {"SLIPWAY_HOME": str(stack.home.path)}
    assert slipway_json("env", env=env) == (0, stack.exports)
    assert slipway_json("status", resident.id, env=env)[1]["status"] == "deployed"
    assert resident.id in str(slipway_json("list", "--status", "deployed", env=env)[1])
    assert "verdict" in slipway_json("logs", resident.id, env=env)[1]
    assert slipway_json("status", "nothing", env=env)[0] == 1
    assert slipway_json("migrate", env=env) == (0, {"ok": True})
    wrong = stack.exports | {"SLIPWAY_AIRFLOW_PASSWORD": "wrong"}
    assert slipway_json("list", env=wrong)[0] == 3


def test_doctor_passes_a_sound_installation_and_gives_each_fault_its_remedy(stack, resident, tidy):
    env = {"SLIPWAY_HOME": str(stack.home.path)}
    code, found = slipway_json("doctor", env=env)
    assert (code, len(found["checks"])) == (0, 8), found
    assert ["SLIPWAY_CLUSTER_LOCAL" in warning["message"] for warning in found["warnings"]] == [True]
    faults = {
        "SLIPWAY_PREDICTOR_IMAGE": "missing:1",
        "SLIPWAY_MODEL_BUCKET": "not-ours",
        "SLIPWAY_LEDGER_CONN_ID": "none",
    }
    code, found = slipway_json("doctor", env=env | faults)
    assert (code, {check["name"] for check in found["checks"] if check["remedy"]}) == (
        3,
        {"ledger", "buckets", "predictor image"},
    )
    _, found = slipway_json("doctor", env=env | {"SLIPWAY_NAMESPACE": "missing"})
    assert "namespace missing" in next(check["message"] for check in found["checks"] if check["name"] == "permissions")


def test_the_portal_guides_curl_lines_work(stack, tiny, tidy):
    script = "\n".join(re.findall(r"```sh\n(.*?)```", (ROOT / "docs/portal.md").read_text(), re.DOTALL))
    done = subprocess.run(
        ["sh", "-euc", script], env=os.environ | stack.exports | {"REPO": tiny.name}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    for said in ('"state": "success"', '"status":"deployed"', '"model_output"', '"dag_id":"teardown_submission"'):
        assert said in done.stdout
