"""The plugin's routes and pages, in Airflow's own API server."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed

import httpx
import pytest

from slipway.client import Action, Conversation, SlipwayError
from slipway.ledger.runs import run_log
from slipway.ledger.submissions import admission
from tests.support.cases import ROOT, case
from tests.support.commands import run, slipway_json
from tests.support.hub import TOKEN
from tests.support.ledger import SETTINGS, admit, clean_up, deploy, fail, withdraw
from tests.support.plugin_site import every_route
from tests.support.serving import serving

API = "/slipway/api"


def every_request():
    for method, path in [*every_route(), ("GET", "/slipway/api/openapi.json")]:
        for action in Action if "{action}" in path else [None]:
            yield (
                method,
                path.format(
                    submission_id="resident_v1",
                    run_id="x",
                    name="pages.css",
                    battle_id="x",
                    request_id="x",
                    suite="x",
                    action=action,
                ),
            )


def test_every_route_refuses_anonymous_and_forged_callers(site, resident):
    routes = list(every_request())
    assert len(routes) >= 16
    for method, path in routes:
        for headers, status in (({}, 401), ({"Authorization": "Bearer forged"}, 403)):
            answer = httpx.request(method, site.url + path, json={}, headers=headers | {"X-Slipway-Request": "1"})
            assert answer.status_code == status, path
            assert resident.repo not in answer.text


def test_a_read_only_user_can_read_and_change_nothing(site, resident):
    runs = site.airflow("GET", "dags/~/dagRuns")["total_entries"]
    with site.http_as("viewer", "VIEWER") as viewer:
        assert viewer.get(f"{API}/submissions/{resident.id}").json()["status"] == "deployed"
        assert "data-opens" not in viewer.get(f"/slipway/submissions/{resident.id}").text
        harmless = ("validate", "preflight", "compare", "chat", "stream", "battles", "vote")
        own = (f"{API}/keys/pages.css", f"{API}/hub-token")  # Anyone may remove theirs.
        changing = [
            (method, path)
            for method, path in every_request()
            if method != "GET" and not path.endswith(harmless) and not (method == "DELETE" and path in own)
        ]
        answers = [viewer.request(method, path, json={}) for method, path in changing]
        assert [(answer.status_code, answer.json()["kind"]) for answer in answers] == [(403, "not_allowed")] * 30
    assert site.airflow("GET", "dags/~/dagRuns")["total_entries"] == runs


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 403),
        ({"Authorization": "Basic eDp5"}, 403),
        ({"X-Slipway-Request": "1", "Sec-Fetch-Site": "cross-site"}, 403),
        ({"X-Slipway-Request": "1", "Sec-Fetch-Site": "same-origin"}, 409),
    ],
)
def test_a_cookie_changes_something_only_from_our_own_pages(site, resident, headers, status):
    cookie = {"Cookie": f"_token={site.token_as('admin', 'ADMIN')}"}
    assert (
        httpx.post(f"{site.url}{API}/submissions/{resident.id}/redeploy", headers=cookie | headers).status_code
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
    documented = re.findall(r"`(?:GET|POST|DELETE) ([a-z][\w/<> -]*)`", (ROOT / "docs/portal.md").read_text())
    documented = {re.sub(r"<.*?>", "{}", f"/api/{path}") for path in documented}
    assert {re.sub(r"{.*?}", "{}", path) for path in paths if "{action}" not in path} <= documented


@pytest.mark.parametrize(
    ("method", "path", "body", "status"),
    [
        ("GET", "/submissions/nothing", None, 404),
        ("GET", "/submissions/a%00b", None, 404),
        ("GET", "/runs/nothing", None, 404),
        ("GET", "/runs/nothing?try=1", None, 404),
        ("GET", "/submissions?status=odd", None, 422),
        ("POST", "/submissions/resident_v1/chat", {"url": "http://127.0.0.1:1"}, 422),
        ("POST", "/submissions/resident_v1/resubmit", {"best_of": 0}, 422),
        ("POST", "/submissions/resident_v1/retry", None, 409),
        ("POST", "/submissions/resident_v1/scale", {"min_replicas": 99}, 422),
        ("POST", "/submissions", {"model_repo": "no repo"}, 422),
        ("POST", "/runs/nothing/cancel", None, 404),
        ("POST", "/endpoints/Chat/promote", {"submission_id": "resident_v1"}, 422),
        ("POST", "/endpoints/nothing/rollback", None, 404),
        ("POST", "/compare", {"a": "resident_v1", "b": "resident_v1", "judge": "resident_v1"}, 422),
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


def test_an_expired_login_and_a_ledger_that_is_down_each_have_their_own_status_and_words(site, admin):
    expired = site.token_as("admin", "ADMIN", expiration_time_in_seconds=-60)
    late = [
        admin.get(f"/slipway/{path}", headers={"Authorization": f"Bearer {expired}"}) for path in ("api/runs", "runs")
    ]
    site.sql("ALTER TABLE slipway_endpoints RENAME TO away")
    try:
        down = [admin.get(f"/slipway/{path}") for path in ("api/endpoints", "endpoints")]
    finally:
        site.sql("ALTER TABLE away RENAME TO slipway_endpoints")
    assert [(api.status_code, api.json()["kind"], page.status_code) for api, page in (late, down)] == [
        (401, "login_expired", 401),
        (503, "server_down", 503),
    ]
    assert ("Log in again" in late[1].text, "cannot answer" in down[1].text) == (True, True)


def test_preflight_checks_the_repos_with_the_callers_token_and_only_so_many_wait_for_the_hub(
    site, admin, hub, repo, tmp_path
):
    (file := tmp_path / "submission.yaml").write_text(f"model_repo: {hub.publish(repo, private=True).name}")
    ada = site.env_as("ada")
    assert slipway_json("preflight", file, "--remote", env=ada)[0] == 1
    assert slipway_json("hub-token", "set", stdin=f"{TOKEN}\n", env=ada)[1]["account"] == "platform"
    code, found = slipway_json("preflight", file, "--remote", env=ada)
    assert (code, found["ok"]) == (0, True)
    [error] = site.client.preflight({"model_repo": "acme/nothing"}).errors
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


def test_a_chat_streams_and_one_that_breaks_off_gives_its_slot_back(site, resident):
    def dying(exchange):
        exchange.begin(200, 999, {"Content-Type": "text/event-stream"})
        exchange.wfile.write('data: {"text": "Hi\u2028there"}\n\n'.encode())
        exchange.hang_up()

    def chat():
        parts.clear()
        return site.client.stream_chat(resident.id, Conversation(), parts.append)

    parts = []
    assert chat().model_output == "".join(parts)
    with serving(dying) as url, site.door.rerouted(resident.id, url):
        for _ in range(70):  # More than may be open at once, so each must give its slot back.
            with pytest.raises(SlipwayError, match="ended before"):
                chat()
    assert parts == ["Hi\u2028there"]


def test_an_idempotency_key_belongs_to_one_user_and_one_body(site):
    def send(user, repo):
        headers = {"Authorization": f"Bearer {site.token_as(user)}", "Idempotency-Key": "order-1"}
        return httpx.post(
            f"{site.url}/slipway/api/submissions", json={"model_repo": repo, "top_p": 1.0}, headers=headers, timeout=60
        )

    first, again, other_user, other_body = (
        send("kim", "a/b"),
        send("kim", "a/b"),
        send("lee", "a/b"),
        send("kim", "a/c"),
    )
    assert [each.status_code for each in (first, again, other_user, other_body)] == [202, 202, 202, 409]
    assert first.json() == again.json() != other_user.json()
    runs = [
        site.airflow("GET", "dags/{dag_id}/dagRuns/{run_id}".format_map(each.json())) for each in (first, other_user)
    ]
    assert [each["triggering_user_name"] for each in runs] == ["kim", "lee"]


def test_a_reader_who_tries_a_change_is_told_so_and_the_platform_is_not_blamed(site, resident, tmp_path):
    env = site.env_as("reader", "VIEWER")
    (file := tmp_path / "submission.yaml").write_text("model_repo: a/b")
    for command in (("promote", resident.id, "theirs"), ("submit", file)):
        done = run("slipway", *command, env=env)
        assert (done.returncode, done.stderr.startswith("not_allowed: ")) == (1, True), done.stderr


def test_an_old_run_and_each_try_have_a_page_of_their_own(site, admin):
    first = fail(site.ledger, admit(site.ledger, submission_id="again_v1"))
    clean_up(site.ledger, first)
    first = deploy(site.ledger, admission.readmit(site.ledger, first, SETTINGS))
    run_log.end_try(site.ledger, first)
    clean_up(site.ledger, withdraw(site.ledger, first, keep_builds=True))
    second = deploy(site.ledger, admit(site.ledger, submission_id="again_v1"))

    assert admin.get(f"/slipway/runs/{second.run_id}").headers["Location"] == "/slipway/submissions/again_v1"
    assert f"runs/{first.run_id}?try=1" in admin.get("/slipway/submissions/again_v1").text
    latest, failed = (admin.get(f"/slipway/runs/{first.run_id}{query}").text for query in ("", "?try=1"))
    assert ("Try 2 passed" in latest, "<code>too_slow</code> at deploy: the submitter" in failed) == (True, True)
    code, report = slipway_json("status", first.run_id, "--try", 1, env=site.env_as("ada"))
    assert (code, report["status"], report["failure"]["code"]) == (0, "torndown", "too_slow")
