"""Airflow as the values from `slipway init` set it up: Celery, FAB and a path prefix."""

import json
import shutil

import httpx
import openai
import psutil
import pytest
import torch

from slipway.client import Action, Conversation
from slipway.cluster.api import Resource
from slipway.core.dags import STAGES
from slipway_sandbox import processes
from tests.support.cases import CHAT_MODEL, ROOT, real_model
from tests.support.commands import run
from tests.support.crowd import HELLO, admin_http, hanging_chats, portal_calls
from tests.support.models import edit_weights


def test_tasks_that_announce_at_once_on_a_fresh_install_all_succeed(stack):
    stack.sql("TRUNCATE asset, asset_event CASCADE", database="airflow")
    # The delay makes certain that they would overlap.
    with stack.before_insert("asset", "PERFORM pg_sleep(5)", database="airflow"):
        runs = [stack.client.submit({"model_repo": ""}) for _ in range(3)]
        assert [stack.end(run).failure.code for run in runs] == ["invalid_submission"] * 3
    assert [stack.tasks(run)["record_teardown"]["state"] for run in runs] == ["success"] * 3
    assert {stack.tasks(run)["delete_service"]["state"] for run in runs} == {"skipped"}  # They made nothing.
    events = stack.airflow("GET", "assets/events")["asset_events"]
    assert sorted(event["source_run_id"] for event in events) == sorted(run.run_id for run in runs)


def test_a_real_model_deploys_on_a_celery_worker_and_answers_the_command(stack, deployed):
    [(on_celery,)] = stack.sql("SELECT count(*) FROM celery_taskmeta WHERE status = 'SUCCESS'", database="airflow")
    assert on_celery >= len(deployed.stages)
    assert stack.url.endswith("/airflow")
    assert [stage.name for stage in deployed.stages] == [name for name in STAGES if name != "evaluate"]
    assert [change.status for change in deployed.history] == ["pending", "deployed"]
    builds = [(build.profile, build.uri.split("/")[2], build.reused) for build in deployed.builds]
    assert builds == [("w8a16", "slipway-models", False), ("none", "slipway-rewards", False)]
    code, reply = stack.command("chat", "smollm2_v1", "What should I cook tonight?")
    assert (code, len(reply["candidates"]), bool(reply["model_output"].strip())) == (0, 4, True)
    service = stack.cluster.get(Resource.INFERENCE_SERVICE, "smollm2-v1")
    assert service["metadata"]["labels"]["networking.kserve.io/visibility"] == "cluster-local"


def test_the_real_model_was_measured_and_is_served_as_it_was_built(deployed):
    assert (0 < deployed.builds[0].kl < 0.01, deployed.builds[1].kl) == (True, None)
    assert (0.5 < deployed.stress.bits_per_byte < 1.2, deployed.stress.drift < 0.01) == (True, True)


def test_openais_own_client_talks_to_the_real_model_through_its_endpoint(stack, deployed):
    client = openai.OpenAI(base_url=f"{stack.client.endpoint('chat').url}/openai/v1", api_key=stack.key)
    assert "default" in [model.id for model in client.models.list()]

    def say(text, **options):
        options |= {"model": "default", "temperature": 0, "messages": [{"role": "user", "content": text}]}
        whole, chunks = (
            client.chat.completions.create(**options),
            client.chat.completions.create(stream=True, **options),
        )
        parts = list(filter(None, (chunk.choices[0].delta.content for chunk in chunks)))
        assert (len(parts) > 1, "".join(parts)) == (True, whole.choices[0].message.content)
        return whole.choices[0].message.content, whole.choices[0].finish_reason

    reply, reason = say("What is the capital of France?", max_tokens=9)
    assert (reply.startswith("The capital of France is Paris."), reason) == (True, "length")
    assert say("What is the capital of France?", stop=["nce is"]) == ("The capital of Fra", "stop")
    # This character takes three tokens.
    options = {"model": "default", "prompt": "龍" * 30, "temperature": 0, "max_tokens": 12}
    whole = client.completions.create(**options).choices[0]
    assert (whole.text, whole.finish_reason) == ("龍" * 4, "length")
    assert "".join(chunk.choices[0].text for chunk in client.completions.create(stream=True, **options)) == whole.text


def test_the_command_streams_a_chat_and_keeps_its_history(stack, deployed):
    env, lines = {"SLIPWAY_HOME": str(stack.home.path)}, "My name is Quillon.\n\nWhat is my name?\n"
    streamed = run("slipway", "chat", "smollm2_v1", env=env, stdin=lines)
    assert (streamed.returncode, len(streamed.stdout.splitlines()) >= 2) == (0, True), streamed.stderr
    printed = run("slipway", "chat", "smollm2_v1", "--json", env=env, stdin=lines).stdout
    first, end = json.JSONDecoder().raw_decode(printed)
    history = f"Quillon.<|im_end|>\n<|im_start|>assistant\n{first['model_output'].strip()}<|im_end|>"
    assert history in json.loads(printed[end:])["model_input"]
    parts = []
    prediction = stack.client.stream_chat("smollm2_v1", Conversation(**HELLO), parts.append)
    assert (len(parts) > 1, "".join(parts)) == (True, prediction.model_output)


@pytest.mark.soak  # tests/dags has the same with a tiny model.
def test_the_demos_model_that_is_too_slow_leaves_nothing(stack, deployed):
    before = stack.objects()
    code, slow = stack.command("submit", ROOT / "examples/too-slow.yaml", "--wait")
    assert (code, slow["status"], slow["failure"]["code"], slow["failure"]["owner"]) == (
        1,
        "torndown",
        "too_slow",
        "submitter",
    )
    assert stack.airflow("GET", f"dags/deploy_submission/dagRuns/{slow['run_id']}")["state"] == "failed"
    assert (stack.pods(slow["submission_id"]), stack.objects(), stack.leaks()) == ([], before, [])
    assert "verdict" in stack.command("logs", slow["submission_id"])[1]


def test_200_portal_calls_and_airflows_own_are_answered_while_chats_hang_up_to_their_bound(stack, deployed):
    with admin_http(stack) as http, hanging_chats(stack, http, deployed.submission_id, 64) as chats:
        assert portal_calls(http, deployed.submission_id) == [200, 404, 404, 409] * 50
        assert http.get("/api/v2/dags").status_code == 200
        refused = http.post(f"/slipway/api/submissions/{deployed.submission_id}/chat", json=HELLO)
        assert (refused.status_code, refused.json()["code"], refused.headers["Retry-After"]) == (
            429,
            "no_capacity",
            "1",
        )
        assert not any(chat.done() for chat in chats)
    assert stack.answers(deployed.submission_id).candidates


def test_fab_lets_a_viewer_read_and_not_act_and_the_charts_probe_needs_no_prefix(stack, deployed):
    login = {"username": "viewer", "password": stack.home.secret("airflow_viewer")}
    headers = {"Authorization": f"Bearer {httpx.post(f'{stack.url}/auth/token', json=login).json()['access_token']}"}
    url = f"{stack.url}/slipway/api/submissions/{deployed.submission_id}"
    answers = httpx.get(url), httpx.get(url, headers=headers), httpx.post(f"{url}/teardown", headers=headers)
    assert [answer.status_code for answer in answers] == [401, 200, 403]
    assert httpx.get(f"{stack.home.url('airflow')}/api/v2/monitor/health").json()["scheduler"]["status"] == "healthy"


def test_redis_and_the_worker_listen_on_loopback_only(stack):
    ours = {process.pid for name in ("redis", "worker") for process in processes.family(stack.home, name)}
    listening = [each.laddr for each in psutil.net_connections() if each.status == "LISTEN" and each.pid in ours]
    assert listening == [("127.0.0.1", stack.home.port("redis"))]


@pytest.mark.soak
@pytest.mark.timeout(1500)
def test_a_real_model_beats_a_damaged_copy_and_not_itself(stack, hub, deployed, tmp_path):
    def add_noise(tensors):
        torch.manual_seed(0)
        for name in [name for name in tensors if ".mlp." in name]:
            tensors[name] += 0.6 * tensors[name].std() * torch.randn_like(tensors[name])

    edit_weights(shutil.copytree(real_model(CHAT_MODEL), tmp_path / "damaged"), add_noise)
    changes = {"model_repo": hub.publish(tmp_path / "damaged").name, "endpoint": None, "max_output_tokens": 24}
    damaged = stack.act(deployed.submission_id, Action.RESUBMIT, changes | {"profile": "none"}).submission_id
    try:
        _, itself = stack.command("compare", "smollm2_v1", "smollm2_v1", "--count", 4)
        _, other = stack.command("compare", "smollm2_v1", damaged, "--count", 20)
    finally:
        stack.clear_away([damaged])
    print(other | {"rounds": other["rounds"][:3]})
    assert (itself["winner"], itself["ties"], other["winner"]) == (None, 4, "smollm2_v1")
