"""Shared services, sleep and the node's cache, in the sandbox."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import transformers

from slipway.client import Action
from slipway.cluster.api import Resource
from slipway.cluster.labels import STOP_ANNOTATION
from tests.support.adapters import greedy, save_adapter
from tests.support.serving import eventually
from tests.support.sharing import GREEDY

pytestmark = pytest.mark.usefixtures("tidy")

SHARED = {"placement": "shared", "profile": "none", "presence_penalty": 0, "frequency_penalty": 0, "stopping_words": []}


def said(stack, url):
    answer = httpx.post(f"{url}/v1/completions", json=GREEDY, headers=stack.with_key, timeout=240)
    return answer.raise_for_status().json()["choices"][0]["text"]


def put_to_sleep(stack, report):
    """As the gateway does after SLIPWAY_IDLE_S."""
    stack.kubectl("annotate", "inferenceservice", report.service.name, f"{STOP_ANNOTATION}=true", "--overwrite")


def deploy_adapters(stack, hub, base, tiny_llama, folder, count, **conf):
    expected, runs, tokenizer = [], [], transformers.AutoTokenizer.from_pretrained(tiny_llama)
    for seed in range(count):
        ids, _ = greedy(save_adapter(folder / str(seed), tiny_llama, seed=seed))
        expected.append(tokenizer.decode(ids, skip_special_tokens=True))
        runs.append(stack.submit(hub.publish(folder / str(seed)), base_repo=base.name, **SHARED, **conf))
        if seed % 3 == 2:  # The node has memory for only so many quantizers.
            stack.succeed(runs[-1])
    return list(map(stack.succeed, runs)), expected


def test_an_adapter_and_a_variant_share_a_pod_that_sleeps_wakes_and_ends_with_them(
    stack, hub, tiny, tiny_llama, tmp_path
):
    [adapter], [expected] = deploy_adapters(stack, hub, tiny, tiny_llama, tmp_path, 1, min_replicas=0)
    name = adapter.service.name
    [pod] = stack.pods(name)
    assert ({build.kind for build in adapter.builds}, adapter.stress.drift < 0.05) == ({"adapter", "model"}, True)
    variant = stack.succeed(run := stack.submit(tiny, **SHARED, min_replicas=0, formatter="vicuna"))
    assert (variant.service.name, stack.pods_started(run)) == (name, 0)
    assert [each["metadata"]["uid"] for each in stack.pods(name)] == [pod["metadata"]["uid"]]
    assert said(stack, adapter.service.url) == expected != said(stack, variant.service.url)

    put_to_sleep(stack, adapter)
    assert said(stack, adapter.service.url) == expected  # It arrives as the service goes to sleep.
    # For a second the gateway's pods still tell each other that it was waited for, and so may wake it again.
    eventually(lambda: put_to_sleep(stack, adapter) or not stack.pods(name), every_s=1)
    assert (stack.sweep(), stack.client.report(variant.submission_id).health.asleep) == ([], True)
    assert stack.answers(variant.submission_id).candidates
    [line] = [each for each in stack.command("services")[1] if each["name"] == name]
    assert (len(line["members"]), line["wake_s"] > 0, line["saved_by_sharing_s"] > 0) == (2, True, True)

    stack.act(variant.submission_id, Action.TEARDOWN)
    assert said(stack, adapter.service.url) == expected
    stack.act(adapter.submission_id, Action.TEARDOWN)
    assert (stack.pods(name), stack.cluster.get(Resource.INFERENCE_SERVICE, name)) == ([], None)
    assert stack.cluster.find(Resource.POD, {"slipway/role": "cache"})[0]["status"]["phase"] == "Running"


@pytest.mark.soak
@pytest.mark.timeout(1800)
def test_thirty_adapters_are_served_by_one_pod(stack, plain, hub, tiny, tiny_llama, tmp_path):
    reports, expected = deploy_adapters(stack, hub, tiny, tiny_llama, tmp_path, 30)
    [name] = {report.service.name for report in reports}
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda report: said(stack, report.service.url), reports * 2)) == expected * 2
    assert (len(stack.pods(name)), len(set(expected))) == (1, 30)


@pytest.mark.soak
def test_six_sleepers_answer_in_turn_on_a_node_with_room_for_two_while_airflow_is_down(stack, plain, tiny):
    reports = [stack.succeed(run) for run in [stack.submit(tiny, min_replicas=0) for _ in range(6)]]
    assert stack.key
    for report in reports:
        put_to_sleep(stack, report)
    eventually(lambda: not any(stack.pods(report.submission_id) for report in reports))
    with stack.node_full(room=2), stack.without("api-server", "scheduler", "triggerer"):
        assert all(said(stack, report.service.url) for report in reports)
        assert [bool(stack.pods(report.submission_id)) for report in reports] == [False] * 4 + [True] * 2
    for report in reports:
        stack.act(report.submission_id, Action.TEARDOWN)
    labels = stack.home.path / "cache"
    eventually(
        lambda: not any(reports[0].builds[0].uri in each.read_text() for each in labels.glob("*/label.json")), 60
    )
