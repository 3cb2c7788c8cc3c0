"""The routes and commands that need tasks to run."""

import json
from contextlib import contextmanager

import pytest

from slipway.client import ApiError, Client, SlipwayError
from slipway.core.dags import DEPLOY_DAG, TEARDOWN_DAG
from tests.support.commands import run, slipway_json
from tests.support.crowd import admin_http
from tests.support.hub import TOKEN
from tests.support.serving import serving


@pytest.fixture
def admin(stack):
    with admin_http(stack) as http:
        yield http


@contextmanager
def paused(stack, dag):
    stack.airflow("PATCH", f"dags/{dag}", {"is_paused": True})
    try:
        yield
    finally:
        stack.airflow("PATCH", f"dags/{dag}", {"is_paused": False})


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


def test_a_run_is_cancelled_before_its_first_task_and_a_portal_finds_it_and_reads_its_logs(stack, tiny, tidy):
    env = {"SLIPWAY_HOME": str(stack.home.path)}
    with paused(stack, DEPLOY_DAG):
        run = stack.submit(tiny, developer_uid="dev_cancelling")
        assert slipway_json("cancel", run.run_id, "--wait", env=env)[0] == 0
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


def test_a_run_id_submits_once_and_the_client_renews_its_token(stack):
    with Client(stack.url, "admin", stack.home.secret("airflow_admin"), token="expired") as client:
        first = client.submit({"model_repo": ""}, run_id="once")
        assert client.run_report("once").run_id == "once"
        assert client.submit({"model_repo": ""}, run_id="once") == first
        with pytest.raises(SlipwayError, match="another submission"):
            client.submit({"model_repo": "a/b"}, run_id="once")
        assert not client.wait(first).succeeded


@pytest.mark.journey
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


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 1


def test_a_conf_that_airflow_cannot_hand_to_a_task_has_a_verdict(stack):
    extras = [{"top_k": 10**30}, {"timestamp": -(10**400)}, nested(200)]
    runs = [(DEPLOY_DAG, {"model_repo": "a/b"} | each) for each in extras]
    for dag, conf in [*runs, (TEARDOWN_DAG, {"submission_id": "any", "count": 10**30})]:
        # No task may be tried: Airflow's DAG processor would crash on the failure callback of the deepest.
        with paused(stack, dag):
            started = stack.trigger(dag, **conf)
            try:
                report = stack.client.run_report(started.run_id)
            finally:
                stack.sql("DELETE FROM dag_run WHERE run_id = %s", [started.run_id], database="airflow")
        assert (report.status, report.failure.code) == ("failed", "invalid_submission")
