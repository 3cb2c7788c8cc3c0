"""Whole runs, under the real scheduler. Those that can share the machine's time run side by side."""

import json
import shutil

import httpx
import pytest
import transformers
from huggingface_hub.errors import HfHubHTTPError

from slipway.client import Conversation, Turn
from slipway.cluster.api import Resource
from slipway.core.dags import DEPLOY_DAG
from slipway.core.errors import Code
from slipway.settings import Settings
from slipway.storage.s3 import S3Store
from tests.support.adapters import save_adapter
from tests.support.cases import case, real_model
from tests.support.models import edit_json, edit_weights, save_reward_model
from tests.support.repos import DOOMED, ORDINARY
from tests.support.serving import eventually
from tests.support.templates import CHATML
from tools.catalog.tiny import random_model, save_repo, tiny_config

pytestmark = pytest.mark.usefixtures("tidy")


def assert_refused_at_once(stack, run, code, stage="preflight"):
    report, tasks = stack.end(run), stack.tasks(run)
    assert (report.failure.code, report.failure.stage) == (code, stage), report.failure
    assert (tasks[stage]["try_number"], tasks["quantize"]["try_number"]) == (1, 0)
    assert stack.on_run("GET", run)["state"] == "failed"
    return report


def test_the_old_records_deploy_and_the_one_that_was_too_slow_is_cleaned_up(stack, hub, tiny, tiny_llama, tmp_path):
    chat, reward = hub.publish(tiny_llama).name, hub.publish(save_reward_model(tmp_path)).name
    records = [case("chatml"), case("quoted-stop-words"), case("with-reward", reward_repo=reward)]
    runs = [stack.client.submit(record | {"model_repo": chat}) for record in records]
    slow = stack.client.submit(case("pasted-stop-words", model_repo=tiny.name, max_latency_s=0.001))
    chatml, quoted, rewarded = map(stack.end, runs)
    assert [report.status for report in (chatml, quoted, rewarded)] == ["deployed"] * 3
    assert chatml.warnings == ()
    assert "pasted_stop_words" in [warning.code for warning in quoted.warnings]
    spec = stack.s3.get_object(Bucket="slipway-models", Key=f"slipway/specs/{quoted.submission_id}/1/spec.json")
    assert (
        json.load(spec["Body"])["generation_params"]["stopping_words"]
        == case("quoted-stop-words")["generation_params"]["stopping_words"]
    )
    assert rewarded.service.name == "example-with-reward-3473-v88"
    prediction = stack.answers(rewarded.submission_id)
    assert prediction.reward_input.endswith(prediction.model_output)
    failed = stack.end(slow)
    assert (failed.status, failed.failure.code, failed.stress.passed) == ("torndown", Code.TOO_SLOW, False)
    assert "Deleting inferenceservices/example-pasted-stop-words-v3" in stack.log(slow, "delete_service")
    # They arrived together. One pod made the chat model for all, and one the reward model.
    assert sum(map(stack.pods_started, runs)) == 2


def test_doomed_submissions_are_refused_with_no_pod_and_no_second_try(stack, hub, tiny_llama, tmp_path, outside):
    def damaged(kind):
        DOOMED[kind][0](folder := shutil.copytree(tiny_llama, tmp_path / kind))
        return hub.publish(folder).name

    token = "hf_" + "Zq9" * 12
    at_preflight = {
        Code.UNSUPPORTED_WEIGHTS: case("chatml", submission_id=None, model_repo=damaged("vendor-native")),
        Code.UNSUPPORTED_ARCHITECTURE: {"model_repo": damaged("own code")},
        Code.INCOMPLETE_REPO: {"model_repo": damaged("LFS pointer")},
        Code.INCONSISTENT_REPO: {"model_repo": damaged("wrong width")},
        Code.REPO_GATED: {"model_repo": hub.publish(tiny_llama, gated=True).name},
        Code.REPO_NOT_FOUND: {"model_repo": "acme/nothing"},
    }
    runs = {code: stack.client.submit(conf) for code, conf in at_preflight.items()}
    placeholder, folder = (
        stack.client.submit(case("bad-placeholder")),
        stack.client.submit({"model_repo": str(tiny_llama)}),
    )
    leaked = stack.trigger(DEPLOY_DAG, model_repo="acme/private", model_name=token)

    for code, run in runs.items():
        assert assert_refused_at_once(stack, run, code).status == "torndown"
    refused = {
        run.run_id: assert_refused_at_once(stack, run, Code.INVALID_SUBMISSION, "admit")
        for run in (placeholder, folder, leaked)
    }
    report = refused[placeholder.run_id]
    assert (report.status, report.submission_id) == ("failed", None)
    assert "formatter.response_template: {prompt}" in report.failure.message
    assert stack.result(placeholder) == report.model_dump(mode="json")
    assert (
        "invalid_submission (the submitter's fault) at admit" in stack.log(placeholder, "verdict").split("Error: ")[-1]
    )
    assert "Revoke" in refused[leaked.run_id].failure.message
    assert token not in str(stack.sql("SELECT * FROM slipway_runs"))
    assert not [path for path in (stack.home.path / "airflow/logs").rglob("*.log") if token in path.read_text()]
    assert not any(run.run_id in outside.pages.read_text() for run in (*runs.values(), placeholder))


def test_a_cluster_without_kserve_is_found_before_any_pod_and_wakes_on_call(stack, hub, outside, tmp_path):
    reward = hub.publish(save_reward_model(tmp_path))

    def serve(served):
        patch = json.dumps([{"op": "replace", "path": "/spec/versions/0/served", "value": served}])
        stack.kubectl("patch", "crd", "inferenceservices.serving.kserve.io", "--type=json", f"--patch={patch}")
        eventually(lambda: ("serving.kserve.io" in str(stack.cluster.call("GET", "/apis"))) == served)

    with stack.without("kserve"):
        serve(False)
        try:
            run = stack.client.submit(case("with-reward", submission_id=None, reward_repo=reward.name))
            report = assert_refused_at_once(stack, run, Code.CLUSTER_NOT_READY)
        finally:
            serve(True)
    assert (report.failure.owner, report.status) == ("platform", "torndown")
    eventually(lambda: f"{run.run_id} cluster_not_ready" in outside.pages.read_text())


def test_any_text_goes_through_the_real_dag_unchanged(stack, hub, repo, tmp_path):
    text = "'\"$(HOME) $$ {{ 7*7 }} {% raw %} %s \\ \r\n# é 龍 🙂 \x1b[31m <b>"
    literal = text.replace("{", "{{").replace("}", "}}")
    ORDINARY["pickled"](repo)
    ORDINARY["sentencepiece"](repo)
    reward = hub.publish(save_reward_model(tmp_path / "reward"))
    conf = {"memory_template": literal, "stopping_words": [text], "max_input_tokens": 400, "profile": "w4a16"}
    report = stack.deploy(hub.publish(repo), reward_repo=reward.name, model_name="{{ x }} $(y)", **conf)
    assert report.submission.generation_params.stopping_words == (text,)
    assert stack.answers(report.submission_id).model_input.startswith(text)
    assert "7*7" not in json.dumps([stack.cluster.find(resource, {}) for resource in Resource])
    assert httpx.post(
        f"{report.service.url}/v1/models/old-name:predict", json={"instances": ["Hi"]}, timeout=60
    ).is_success


def test_an_adapter_on_a_current_multimodal_family_deploys(stack, hub, tmp_path):
    base = save_repo(
        random_model("Qwen3_5ForConditionalGeneration", tiny_config("qwen3_5")).bfloat16(), tmp_path / "base"
    )
    save_adapter(tmp_path / "adapter", base, auto=transformers.AutoModelForImageTextToText, target_modules=["up_proj"])
    adapter, base = hub.publish(tmp_path / "adapter"), hub.publish(base)
    report = stack.deploy(adapter, base_repo=base.name, stopping_words=[])
    assert [(build.repo, build.profile) for build in report.builds] == [(adapter.name, "w8a16")]
    assert stack.answers(report.submission_id).candidates


def test_faults_that_only_a_pod_can_find_have_their_codes_and_are_not_retried(stack, hub, tiny_llama, tmp_path):
    nan, odd, crashing, garbage = (shutil.copytree(tiny_llama, tmp_path / name) for name in "abcd")
    edit_weights(nan, lambda tensors: tensors["model.norm.weight"].fill_(float("nan")))
    edit_json(odd / "config.json", hidden_act="nonsense")
    # Every weight is finite, and the logits are not.
    edit_weights(
        crashing, lambda tensors: [tensors[f"{name}.weight"].fill_(1e30) for name in ("model.norm", "lm_head")]
    )
    edit_weights(garbage, lambda tensors: tensors["lm_head.weight"].zero_())
    # Its pod would wait for ever, so the run ends only if the doomed submission's other pod is stopped.
    stalled = hub.publish(save_reward_model(tmp_path / "reward"), hold_from=0)
    expected = {
        stack.submit(hub.publish(nan), reward_repo=stalled.name): (Code.BAD_WEIGHTS, "quantize", "model.norm.weight"),
        (refused := stack.submit(hub.publish(odd))): (Code.INCONSISTENT_REPO, "inspect", "nonsense"),
        stack.submit(hub.publish(crashing)): (Code.MODEL_CRASHED, "deploy", "last lines"),
        stack.submit(hub.publish(garbage), temperature=0): (Code.BAD_REPLIES, "stress_check", "Of 3 replies"),
    }
    for run, (code, stage, said) in expected.items():
        report = stack.end(run)
        assert (report.status, report.failure.code, report.failure.stage) == ("torndown", code, stage), report.failure
        assert said in report.failure.message
        assert stack.retries(run, stage) == 0
    assert stack.pods_started(refused) == 0
    stalled.hold_from = None


def test_a_native_template_that_fails_is_refused_before_any_gpu_even_if_the_build_exists(stack, hub, repo):
    edit_json(repo / "tokenizer_config.json", chat_template="{{ raise_exception(why) if why }}" + CHATML)
    with stack.failing({"built": "upload_spec"}):
        [build] = stack.end(stack.submit(published := hub.publish(repo), run_id="built")).builds
    assert build.kl > 0
    report = stack.end(stack.submit(published, formatter="native", chat_template_kwargs={"why": "$(HOME) {{ 7*7 }}"}))
    assert (report.failure.code, report.failure.stage) == (Code.INCONSISTENT_REPO, "inspect")
    assert "$(HOME) {{ 7*7 }}" in report.failure.message


def test_a_sites_pod_policy_applies_and_a_missing_image_is_the_platforms_fault(stack, hub, tiny_llama, resident):
    with stack.node_full():
        runs = {"inspect": stack.submit(hub.publish(tiny_llama)), "deploy": stack.submit(resident.repo)}
        for stage, run in runs.items():
            stack.await_task(run, stage, "deferred")
            [pod] = eventually(lambda run=run: stack.pods(stack.client.run_report(run.run_id).submission_id))
            # The Kubernetes provider builds the pods that run once, so the site's `pod_mutation_hook` applies to it.
            assert pod["metadata"]["labels"].get("site/policy") == ("applied" if stage == "inspect" else None)
            stack.kubectl("set", "image", f"pod/{pod['metadata']['name']}", "*=missing:1")
    for stage, run in runs.items():
        failure = stack.end(run).failure
        assert (failure.code, failure.owner, failure.stage) == (Code.IMAGE_UNAVAILABLE, "platform", stage)


def test_a_hub_that_is_down_for_a_while_is_retried(stack, hub, repo):
    (repo / "config.json").unlink()
    run = stack.submit(hub.publish(repo, statuses=[503] * 3))
    assert stack.end(run).failure.code is Code.INCOMPLETE_REPO
    assert stack.tasks(run)["preflight"]["try_number"] == 2


@pytest.mark.soak
def test_a_full_quota_is_waited_for_and_a_lost_build_is_made_again(stack, tiny):
    def set_quota(hard):
        """The sandbox has no controller to keep a quota's status."""
        status = {"hard": {"pods": hard}, "used": {"pods": "0"}}
        stack.cluster.call("PATCH", "/api/v1/namespaces/slipway/resourcequotas/pods/status", {"status": status})

    with stack.failing({"keeps_its_build": "upload_spec"}):
        [lost] = stack.end(stack.submit(tiny, run_id="keeps_its_build")).builds
    (store := S3Store(stack.s3, lost.uri, Settings())).delete(store.sizes())
    stack.kubectl("create", "quota", "pods", "--hard=pods=0")
    try:
        set_quota("0")
        stack.await_task(run := stack.submit(tiny), "inspect", "deferred")
        assert "Waiting for quota" in stack.log(run, "inspect")
    finally:
        stack.kubectl("delete", "quota", "pods")
    report = stack.end(run)
    assert (report.status, report.builds[0].uri != lost.uri, stack.retries(run, "inspect")) == ("deployed", True, 0)


@pytest.mark.soak
def test_a_real_model_of_a_current_family_deploys_and_knows_an_answer(stack, hub):
    try:
        granite = hub.publish(real_model("ibm-granite/granite-4.0-350m"))
    except HfHubHTTPError as error:
        pytest.skip(f"The Hub does not serve it: {error}")
    report = stack.deploy(granite, formatter="native", temperature=0)
    assert (report.builds[0].profile, report.warnings) == ("w8a16", ())
    question = Conversation(chat_history=[Turn(sender="user", message="What is the capital of France?")])
    assert "Paris" in stack.client.chat(report.submission_id, question).model_output
