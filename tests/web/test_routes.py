"""The plugin's routes and pages, and the command that uses them."""

import json
import os
import re
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed

import httpx
import jwt
import pytest

from slipway.client import Action, ApiError, Client, Conversation, SlipwayError
from tests.support.cases import ROOT, case
from tests.support.commands import run, slipway_json
from tests.support.hub import TOKEN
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
    from slipway.web.app import ROUTERS

    paths = [(method, route.path) for router in ROUTERS for route in router.routes for method in route.methods]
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
        assert "data-opens" not in viewer.get(f"/slipway/submissions/{resident.id}").text
        harmless = ("validate", "preflight", "compare", "chat", "stream")
        changing = [(method, path) for method, path in every_route() if method != "GET" and not path.endswith(harmless)]
        answers = [viewer.request(method, path, json={}) for method, path in changing]
        assert [(answer.status_code, answer.json()["kind"]) for answer in answers] == [(403, "not_allowed")] * 11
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
    assert admin.get(f"{API}/runs/{report['run_id']}").json() | {"gpu_seconds": 0} == report | {"gpu_seconds": 0}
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
    paths = admin.get(f"{API}/openapi.json").json()["paths"]
    documented = re.findall(r"`(?:GET|POST|DELETE) ([a-z][\w/<> ]*)`", (ROOT / "docs/portal.md").read_text())
    documented = {re.sub(r"<.*?>", "{}", f"/api/{path}") for path in documented}
    assert {re.sub(r"{.*?}", "{}", path) for path in paths if "{action}" not in path} <= documented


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
        ("POST", "/submissions/resident_v1/scale", {"min_replicas": 99}, 422),
        ("POST", "/submissions", {"model_repo": "no repo"}, 422),
        ("POST", "/runs/nothing/cancel", None, 404),
        ("POST", "/endpoints/Chat/promote", {"submission_id": "resident_v1"}, 422),
        ("POST", "/endpoints/nothing/rollback", None, 404),
        ("POST", "/compare", {"a": "resident_v1", "b": "resident_v1"}, 422),
        ("GET", "/usage?since=2026-02-01&until=2026-01-01", None, 422),
        ("POST", "/validate", {"x": "x" * 2**20}, 413),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_gets_a_code_a_cause_and_a_remedy(admin, resident, method, path, body, status):
    answer = admin.request(method, API + path, json=body)
    assert (answer.status_code, answer.json().keys()) == (status, {"code", "message", "remedy", "kind"})
    kinds = {404: "not_found", 409: "wrong_state", 413: "too_large", 422: "invalid"}
    assert answer.json()["kind"] == kinds[status]


def test_an_expired_login_and_a_ledger_that_is_down_each_have_their_own_status_and_words(stack, admin):
    claims = jwt.decode(admin.headers["Authorization"].split()[1], options={"verify_signature": False})
    expired = jwt.encode(claims | {"exp": claims["iat"] - 60}, stack.home.secret("jwt_key"), "HS512")
    late = [
        admin.get(f"/slipway/{path}", headers={"Authorization": f"Bearer {expired}"}) for path in ("api/runs", "runs")
    ]
    stack.sql("ALTER TABLE slipway_endpoints RENAME TO away")
    try:
        down = [admin.get(f"/slipway/{path}") for path in ("api/endpoints", "endpoints")]
    finally:
        stack.sql("ALTER TABLE away RENAME TO slipway_endpoints")
    assert [(api.status_code, api.json()["kind"], page.status_code) for api, page in (late, down)] == [
        (401, "login_expired", 401),
        (503, "server_down", 503),
    ]
    assert ("Log in again" in late[1].text, "cannot answer" in down[1].text) == (True, True)


def test_logs_come_in_order_with_the_pods_own_lines_and_no_secret(stack, resident):
    folder = stack.home.path / f"airflow/logs/dag_id=deploy_submission/run_id={resident.run.run_id}/task_id=upload_spec"
    token = "hf_" + "Zq9" * 12
    with max(folder.glob("*.log")).open("a") as log:
        print(json.dumps({"timestamp": "2099-01-01T00:00:00Z", "level": "info", "event": f"Oops {token}"}), file=log)
    logs = {log.name: "\n".join(log.lines) for log in stack.client.submission_logs(resident.id)}
    assert list(logs).index("preflight") < list(logs).index("deploy") < len(logs) - 1
    assert (list(logs)[-1][:4], "Ready after" in list(logs.values())[-1]) == ("pod/", True)
    assert "Oops ***" in logs["upload_spec"]
    secrets = [token, TOKEN, *stack.home.state.secrets.values()]
    assert [secret for secret in secrets if secret in "".join(logs.values())] == []
    max(folder.glob("*.log")).write_text("")  # Another test looks for tokens in all logs.


def test_preflight_checks_the_repos_with_the_platforms_account_and_only_so_many_wait_for_the_hub(
    stack, admin, hub, resident, repo, tmp_path
):
    (file := tmp_path / "submission.yaml").write_text(f"model_repo: {resident.repo.name}")  # It is private.
    code, found = slipway_json("preflight", file, "--remote", env={"SLIPWAY_HOME": str(stack.home.path)})
    assert (code, found["ok"]) == (0, True)
    [error] = stack.client.preflight({"model_repo": "acme/nothing"}).errors
    assert (error.code, error.field) == ("repo_not_found", "model_repo")

    held, released = hub.publish(repo), threading.Event()
    held.statuses = HangingStatuses(released)
    with ThreadPoolExecutor(9) as callers:
        calls = [callers.submit(admin.post, f"{API}/preflight", json={"model_repo": held.name}) for _ in range(9)]
        try:
            first = next(as_completed(calls, 60)).result()
            assert (first.status_code, first.json()["kind"]) == (429, "busy")
            assert admin.get(f"{API}/submissions").is_success
        finally:
            released.set()
    assert sorted(call.result().status_code for call in calls) == [200] * 8 + [429]


class HangingStatuses(list):
    """The Hub asks this whether to fail a request, and so waits."""

    def __init__(self, released):
        self.released = released

    def __bool__(self):
        return not self.released.wait()


def test_a_run_is_cancelled_before_its_first_task_and_a_portal_finds_it_and_reads_its_logs(stack, tiny, tidy):
    env = {"SLIPWAY_HOME": str(stack.home.path)}
    stack.airflow("PATCH", "dags/deploy_submission", {"is_paused": True})
    try:
        run = stack.submit(tiny, developer_uid="dev_cancelling")
        assert slipway_json("cancel", run.run_id, "--wait", env=env)[0] == 0
    finally:
        stack.airflow("PATCH", "dags/deploy_submission", {"is_paused": False})
    report = stack.end(run)
    assert (report.submission_id, report.failure.code, tiny.reads) == (None, "cancelled", [])
    _, page = slipway_json("runs", "--developer", "dev_cancelling", "--outcome", "failed", env=env)
    assert [(each["run_id"], each["model_repo"]) for each in page["runs"]] == [(run.run_id, tiny.name)]
    assert "cancelled (nobody's fault)" in str(stack.client.run_logs(run.run_id)[0].lines).replace("\\'", "'")
    with pytest.raises(ApiError) as refused:
        stack.client.cancel(run.run_id)
    assert refused.value.kind == "wrong_state"


def test_html_and_terminal_escapes_are_shown_as_text(stack, admin, resident, tidy):
    html, escape = "<img src=x onerror=alert(1)>", "\x1b[2J[bold]"
    refused = stack.end(stack.client.submit({"model_repo": "a/b", html + escape: 1}))
    kept = stack.end(
        stack.client.submit(
            {
                "model_repo": "a/b",
                "model_name": html,
                "developer_uid": html,
                "bot_template": html + escape + "{message}",
                "stopping_words": [f"{html}{escape},"],
            }
        )
    )

    def garbage(exchange):
        said = {"model_output": html + escape, "model_input": "", "reward_input": None, "candidates": []}
        said |= {"input_tokens": 1, "output_tokens": 1, "finish_reason": "stop"}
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


def test_a_chat_streams_and_one_that_breaks_off_gives_its_slot_back(stack, resident):
    def dying(exchange):
        exchange.begin(200, 999, {"Content-Type": "text/event-stream"})
        exchange.wfile.write('data: {"text": "Hi\u2028there"}\n\n'.encode())
        exchange.hang_up()

    def chat():
        parts.clear()
        return stack.client.stream_chat(resident.id, Conversation(), parts.append)

    parts = []
    assert chat().model_output == "".join(parts)
    with serving(dying) as url, stack.readdressed(resident.id, url):
        for _ in range(70):  # More than may be open at once, so each must give its slot back.
            with pytest.raises(SlipwayError, match="ended before"):
                chat()
    assert parts == ["Hi\u2028there"]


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
    assert slipway_json("list", env=wrong)[0] == 1


def test_doctor_passes_a_sound_installation_and_gives_each_fault_its_remedy(stack, resident, tidy):
    env = {"SLIPWAY_HOME": str(stack.home.path)}
    code, found = slipway_json("doctor", env=env)
    assert (code, len(found["checks"])) == (0, 9), found
    assert found["warnings"] == []
    faults = {
        "SLIPWAY_PREDICTOR_IMAGE": "missing:1",
        "SLIPWAY_MODEL_BUCKET": "not-ours",
        "SLIPWAY_LEDGER_CONN_ID": "none",
        "SLIPWAY_ADMINS": "[]",
        "SLIPWAY_CLUSTER_LOCAL": "false",
    }
    code, found = slipway_json("doctor", env=env | faults)
    assert (code, {check["name"] for check in found["checks"] if check["remedy"]}) == (
        3,
        {"admins", "ledger", "buckets", "predictor image"},
    )
    assert [warning["code"] for warning in found["warnings"]] == ["services_exposed"]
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
