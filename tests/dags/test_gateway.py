"""The gateway's own pods, started from its manifests."""

import httpx
import pytest

from slipway.cluster.api import Resource
from slipway.cluster.labels import PORT_ANNOTATION, ROLE
from slipway.cluster.state.pods import is_ready
from tests.support.callers import calling, marked
from tests.support.serving import eventually

pytestmark = pytest.mark.usefixtures("tidy")

HI = {"instances": ["Hi"]}


def requests_counted(stack, model):
    return sum(each["requests"] for each in stack.command("usage", "--tokens")[1] if each["model"] == model)


@pytest.mark.journey
def test_a_key_is_the_only_way_in_and_callers_lose_nothing_to_a_gateway_pods_restart(stack, resident):
    code, made = stack.command("keys", "create", "mine", "--model", resident.id, "--expires", "30d")
    url = f"{stack.exports['SLIPWAY_GATEWAY_URL']}/v1/models/{resident.id}:predict"

    def status(address, key=made["key"]):
        return httpx.post(address, json=HI, headers={"Authorization": f"Bearer {key}"}, timeout=60).status_code

    [pod] = stack.pods(resident.id)
    own_port = f"http://127.0.0.1:{pod['metadata']['annotations'][PORT_ANNOTATION]}/v1/models/default:predict"
    assert (code, status(url), status(url, "wrong"), status(own_port)) == (0, 200, 401, 401)
    assert stack.command("keys", "revoke", "mine")[0] == 0
    eventually(lambda: status(url) == 401, timeout_s=10)

    stack.succeed(stack.client.promote(resident.id, "door"))
    with calling(stack, "door") as calls:
        eventually(lambda: all(calls.answered))
        before = {each["metadata"]["name"] for each in stack.cluster.find(Resource.POD, {ROLE: "gateway"})}
        stack.kubectl("delete", "pod", gone := min(before))
        eventually(lambda: sum(map(is_ready, stack.cluster.find(Resource.POD, {ROLE: "gateway"}))) == 2)
    assert (calls.lost, stack.cluster.get(Resource.POD, gone)) == ([], None)
    eventually(lambda: requests_counted(stack, "door") == sum(map(len, calls.answered)), 30, 1)
    stack.succeed(stack.client.delete_endpoint("door"))


@pytest.mark.second_sandbox
def test_callers_lose_nothing_to_a_split_a_canary_a_rollback_or_a_candidate_whose_pod_dies(stack, plain, tiny):
    runs = stack.submit(tiny, endpoint="moving", **marked(1)), stack.submit(tiny, **marked(2))
    old, new = (stack.succeed(run).submission_id for run in runs)
    with calling(stack, "moving") as calls:
        assert stack.command("split", "moving", f"{old}=50", f"{new}=50", "--wait")[0] == 0
        eventually(lambda: {*calls.answered[0][-20:]} == {"1", "2"})
        assert stack.command("rollback", "moving", "--from", new, "--wait")[0] == 0
        assert stack.command("promote", new, "moving", "--canary", "--wait")[0] == 0
        assert stack.client.endpoint("moving").weights == {new: 100}
        started = stack.client.promote(old, "moving", canary=True)
        eventually(lambda: old in stack.client.endpoint("moving").weights, every_s=0.1)
        with stack.node_full():
            stack.kubectl("delete", "pod", stack.pods(old)[0]["metadata"]["name"], "--force", "--grace-period=0")
            assert stack.end(started).failure.code == "canary_worse"
    assert (calls.lost, stack.client.endpoint("moving").weights) == ([], {new: 100})
    stack.succeed(stack.client.delete_endpoint("moving"))


def test_without_airflow_and_postgres_models_answer_and_keys_hold(stack, plain, resident):
    stack.succeed(stack.client.promote(resident.id, "alone"))
    url = f"{stack.client.endpoint('alone').url}/v1/models/default:predict"
    with (
        calling(stack, "alone") as calls,
        stack.without("api-server", "scheduler", "triggerer"),
        stack.without("postgres"),
    ):
        enough = len(calls.answered[0]) + 50
        eventually(lambda: len(calls.answered[0]) > enough)
        assert httpx.post(url, json=HI).status_code == 401
    assert calls.lost == []
    eventually(lambda: requests_counted(stack, "alone") == sum(map(len, calls.answered)), 60, 1)
    stack.succeed(stack.client.delete_endpoint("alone"))
