"""Whole runs under the real scheduler. The fixtures start them all, so that they run side by side."""

import json
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import pytest
import transformers

from slipway.client import Started
from slipway.cluster.api import Resource
from slipway.core.dags import DEPLOY_DAG
from slipway.core.errors import Code
from tests.support.adapters import save_adapter
from tests.support.cases import ROOT, case
from tests.support.commands import checked
from tests.support.models import edit_json, edit_weights, save_reward_model
from tests.support.repos import DOOMED, ORDINARY
from tests.support.stack import QUICK
from tools.catalog.tiny import random_model, save_repo, tiny_config

pytestmark = pytest.mark.usefixtures(
    "tidy", "doomed", "old_records", "any_text", "multimodal_adapter", "pod_faults", "hub_outage", "portals"
)

TEXT = "'\"$(HOME) $$ {{ 7*7 }} {% raw %} %s \\ \r\n# é 龍 🙂 \x1b[31m <b>"
TOKEN = "hf_" + "Zq9" * 12
RELEASED_PORTAL = """
import json, sys
from slipway.client import Action, Client, Conversation, Turn

with Client(*sys.argv[1:4]) as client:
    deployed = client.wait(client.submit(json.loads(sys.argv[4])), on_progress=lambda _: None, timeout_s=480).report
    assert deployed.status == "deployed", deployed.failure
    name = deployed.submission_id
    assert client.chat(name, Conversation(chat_history=[Turn(sender="User", message="Hello")])).candidates
    assert client.submissions(search=name).submissions[0].submission_id == name
    print(client.wait(client.act(name, Action.TEARDOWN), timeout_s=480).report.status)
"""


@pytest.fixture(scope="module")
def tidy(stack):
    with stack.tidying():
        yield


@pytest.fixture(scope="module")
def copy_of(tiny_llama, tmp_path_factory):
    return lambda: shutil.copytree(tiny_llama, tmp_path_factory.mktemp("copy") / "repo")


@pytest.fixture(scope="module")
def reward_model(tmp_path_factory):
    return save_reward_model(tmp_path_factory.mktemp("reward"))


@pytest.fixture(scope="module")
def doomed(stack, hub, tiny_llama, copy_of):
    """One from each place that refuses. tests/planning has every kind of damage."""

    def damaged(kind):
        DOOMED[kind][0](folder := copy_of())
        return hub.publish(folder).name

    at_preflight = {
        Code.UNSUPPORTED_WEIGHTS: case("chatml", submission_id=None, model_repo=damaged("vendor-native")),
        Code.REPO_GATED: {"model_repo": hub.publish(tiny_llama, gated=True).name},
        Code.QUOTA_EXCEEDED: {"model_repo": hub.publish(tiny_llama).name, "max_replicas": 8},
    }
    return SimpleNamespace(
        at_preflight={code: stack.client.submit(conf) for code, conf in at_preflight.items()},
        placeholder=stack.client.submit(case("bad-placeholder")),
        folder=stack.client.submit({"model_repo": str(tiny_llama)}, push=False),
        leaked=stack.trigger(DEPLOY_DAG, model_repo="acme/private", model_name=TOKEN),
    )


def test_doomed_submissions_are_refused_with_no_pod_and_no_second_try(stack, doomed, outside):
    for code, run in doomed.at_preflight.items():
        assert stack.refused_at_once(run, code).status == "torndown"
    report, _, leaked = (
        stack.refused_at_once(run, Code.INVALID_SUBMISSION, "admit")
        for run in (doomed.placeholder, doomed.folder, doomed.leaked)
    )
    assert (report.status, report.submission_id) == ("failed", None)
    assert "formatter.response_template: {prompt}" in report.failure.message
    assert stack.result(doomed.placeholder) == report.model_dump(mode="json")
    last_error = stack.log(doomed.placeholder, "verdict").split("Error: ")[-1]
    assert "invalid_submission (the submitter's fault) at admit" in last_error
    assert "Revoke" in leaked.failure.message
    assert TOKEN not in str([stack.sql(f"SELECT * FROM slipway_{table}") for table in ("runs", "tries")])
    assert not [path for path in (stack.home.path / "airflow/logs").rglob("*.log") if TOKEN in path.read_text()]
    assert not any(
        run.run_id in outside.pages.read_text() for run in (*doomed.at_preflight.values(), doomed.placeholder)
    )


@pytest.fixture(scope="module")
def old_records(stack, hub, tiny_llama, reward_model):
    chat, reward, other = (hub.publish(folder).name for folder in (tiny_llama, reward_model, tiny_llama))
    records = [case("chatml"), case("quoted-stop-words"), case("with-reward", reward_repo=reward)]
    runs = [stack.client.submit(record | {"model_repo": chat}) for record in records]
    return runs, stack.client.submit(case("pasted-stop-words", model_repo=other, max_latency_s=0.001))


def test_the_old_records_deploy_and_the_one_that_was_too_slow_is_cleaned_up(stack, old_records):
    runs, slow = old_records
    chatml, quoted, rewarded = map(stack.end, runs)
    assert [report.status for report in (chatml, quoted, rewarded)] == ["deployed"] * 3
    assert chatml.warnings == ()
    assert "pasted_stop_words" in [warning.code for warning in quoted.warnings]
    spec = stack.s3.get_object(Bucket="slipway-models", Key=f"slipway/specs/{quoted.submission_id}/1/spec.json")
    given = case("quoted-stop-words")["generation_params"]["stopping_words"]
    assert set(json.load(spec["Body"])["generation_params"]["stopping_words"]) >= {*given, "Me:"}
    assert rewarded.service.name == "example-with-reward-3473-v88"
    prediction = stack.answers(rewarded.submission_id)
    assert prediction.reward_input.endswith(prediction.model_output)
    failed = stack.end(slow)
    assert (failed.status, failed.failure.code, failed.stress.passed) == ("torndown", Code.TOO_SLOW, False)
    assert "delete inferenceservices/example-pasted-stop-words-v3" in stack.log(slow, "delete_service")
    # They arrived together. One pod made the chat model for all, and one the reward model.
    assert sum(map(stack.pods_started, runs)) == 2


@pytest.fixture(scope="module")
def any_text(stack, hub, copy_of, reward_model):
    ORDINARY["pickled"](repo := copy_of())
    ORDINARY["sentencepiece"](repo)
    literal = TEXT.replace("{", "{{").replace("}", "}}")
    conf = {"memory_template": literal, "stopping_words": [TEXT], "max_input_tokens": 400, "profile": "w4a16"}
    conf |= {"reward_repo": hub.publish(reward_model).name, "developer_uid": "dev_text"}
    return stack.submit(hub.publish(repo), model_name="{{ x }} $(y)", **conf)


def test_any_text_goes_through_the_real_dag_unchanged(stack, any_text):
    report = stack.succeed(any_text)
    assert report.submission.generation_params.stopping_words == (TEXT,)
    assert stack.answers(report.submission_id).model_input.startswith(TEXT)
    assert "7*7" not in json.dumps([stack.cluster.find(resource, {}) for resource in Resource])
    alias = f"{report.service.url}/v1/models/old-name:predict"
    assert httpx.post(alias, json={"instances": ["Hi"]}, headers=stack.with_key, timeout=60).is_success


@pytest.fixture(scope="module")
def multimodal_adapter(stack, hub, tmp_path_factory):
    folder, model = (
        tmp_path_factory.mktemp("lora"),
        random_model("Qwen3_5ForConditionalGeneration", tiny_config("qwen3_5")),
    )
    base = save_repo(model.bfloat16(), folder / "base")
    save_adapter(folder / "adapter", base, auto=transformers.AutoModelForImageTextToText, target_modules=["up_proj"])
    adapter, base = hub.publish(folder / "adapter"), hub.publish(base)
    return adapter, stack.submit(adapter, base_repo=base.name, stopping_words=[], developer_uid="dev_adapter")


def test_an_adapter_on_a_current_multimodal_family_deploys(stack, multimodal_adapter):
    adapter, run = multimodal_adapter
    report = stack.succeed(run)
    assert [(build.repo, build.profile) for build in report.builds] == [(adapter.name, "w8a16")]
    assert stack.answers(report.submission_id).candidates


@pytest.fixture(scope="module")
def pod_faults(stack, hub, copy_of, reward_model):
    def submit(folder, **conf):
        return stack.submit(hub.publish(folder), developer_uid="dev_faults", **conf)

    nan, odd, crashing, garbage = (copy_of() for _ in range(4))
    edit_weights(nan, lambda tensors: tensors["model.norm.weight"].fill_(float("nan")))
    edit_json(odd / "config.json", hidden_act="nonsense")
    # Every weight is finite, and the logits are not.
    edit_weights(
        crashing, lambda tensors: [tensors[f"{name}.weight"].fill_(1e30) for name in ("model.norm", "lm_head")]
    )
    edit_weights(garbage, lambda tensors: tensors["lm_head.weight"].zero_())
    # Its pod would wait for ever, so the run ends only if the doomed submission's other pod is stopped.
    stalled = hub.publish(reward_model, hold_from=0)
    yield {
        submit(nan, reward_repo=stalled.name): (Code.BAD_WEIGHTS, "quantize", "model.norm.weight"),
        submit(odd): (Code.INCONSISTENT_REPO, "inspect", "nonsense"),
        submit(crashing): (Code.MODEL_CRASHED, "deploy", "last lines"),
        submit(garbage, temperature=0): (Code.BAD_REPLIES, "stress_check", "Of 3 replies"),
    }
    stalled.hold_from = None


def test_faults_that_only_a_pod_can_find_have_their_codes_and_are_not_retried(stack, pod_faults):
    for run, (code, stage, said) in pod_faults.items():
        report = stack.end(run)
        assert (report.status, report.failure.code, report.failure.stage) == ("torndown", code, stage), report.failure
        assert said in report.failure.message
        assert (stack.retries(run, stage), stack.pods_started(run) > 0) == (0, stage != "inspect")


@pytest.fixture(scope="module")
def hub_outage(stack, hub, copy_of):
    ((repo := copy_of()) / "config.json").unlink()
    return stack.submit(hub.publish(repo, statuses=[503] * 3))


def test_a_hub_that_is_down_for_a_while_is_retried_and_each_try_keeps_its_log(stack, hub_outage):
    assert stack.end(hub_outage).failure.code is Code.INCOMPLETE_REPO
    logs = {log.name: "".join(log.lines) for log in stack.client.run_logs(hub_outage.run_id)}
    assert list(logs)[:3] == ["admit", "preflight (try 1)", "preflight"]
    assert ("hub_unavailable" in logs["preflight (try 1)"], "incomplete_repo" in logs["preflight"]) == (True, True)


@pytest.fixture(scope="module")
def portals(stack, hub, tiny_llama, release):
    """The lines of the guide, and the release's own client."""
    script = "\n".join(re.findall(r"```sh\n(.*?)```", (ROOT / "docs/portal.md").read_text(), re.DOTALL))
    repo, login = hub.publish(tiny_llama).name, (stack.url, "admin", stack.home.secret("airflow_admin"))
    with ThreadPoolExecutor() as pool:
        yield SimpleNamespace(
            guide=pool.submit(checked, "sh", "-euc", script, env=os.environ | stack.exports | {"REPO": repo}),
            released=pool.submit(release.python, RELEASED_PORTAL, *login, json.dumps({"model_repo": repo} | QUICK)),
        )


def test_the_portal_guides_curl_lines_work(stack, portals):
    printed = portals.guide.result()
    for said in ('"state": "success"', '"status":"deployed"', '"model_output"'):
        assert said in printed
    assert stack.succeed(Started.model_validate_json(printed.strip().splitlines()[-1])).status == "torndown"


def test_a_portal_with_the_released_client_deploys_chats_and_tears_down(portals):
    assert portals.released.result().strip() == "torndown"
