"""Whole runs that change the platform for everyone, so each has it to itself."""

import json

import pytest
from huggingface_hub.errors import HfHubHTTPError

from slipway.client import Conversation, Turn
from slipway.core.errors import Code
from slipway.settings import Settings
from slipway.storage.s3 import S3Store
from tests.support.cases import case, real_model
from tests.support.models import edit_json, save_reward_model
from tests.support.serving import eventually
from tests.support.templates import CHATML

pytestmark = pytest.mark.usefixtures("tidy")


@pytest.mark.journey
def test_a_cluster_without_kserve_is_found_before_any_pod_and_wakes_on_call(stack, hub, outside, tmp_path):
    reward = hub.publish(save_reward_model(tmp_path))

    def serve(served):
        patch = json.dumps([{"op": "replace", "path": "/spec/versions/0/served", "value": served}])
        stack.kubectl("patch", "crd", "inferenceservices.serving.kserve.io", "--type=json", f"--patch={patch}")
        eventually(lambda: ("serving.kserve.io" in str(stack.cluster.call("GET", "/apis"))) == served)

    with stack.without("kserve", "kube_controllers"):
        serve(False)
        try:
            run = stack.client.submit(case("with-reward", submission_id=None, reward_repo=reward.name))
            report = stack.refused_at_once(run, Code.CLUSTER_NOT_READY)
        finally:
            serve(True)
    assert (report.failure.owner, report.status) == ("platform", "torndown")
    eventually(lambda: f"{run.run_id} cluster_not_ready" in outside.pages.read_text())


@pytest.mark.soak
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


@pytest.mark.soak
def test_a_full_quota_is_waited_for_and_a_lost_build_is_made_again(stack, tiny):
    with stack.failing({"keeps_its_build": "upload_spec"}):
        [lost] = stack.end(stack.submit(tiny, run_id="keeps_its_build")).builds
    (store := S3Store(stack.s3, lost.uri, Settings())).delete(store.sizes())
    stack.kubectl("create", "quota", "pods", "--hard=pods=0")
    try:
        eventually(lambda: "used" in stack.kubectl("get", "quota", "pods", "--output=jsonpath={.status}"))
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
