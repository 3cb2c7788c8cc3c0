"""Endpoints, replicas, cost and bulk actions, under the real scheduler."""

import csv
import io
from itertools import groupby

import pytest

from slipway.client import Action, ApiError
from slipway.cluster.api import ClusterError, Resource
from slipway.cluster.state.pods import live_pods
from slipway.core.dags import ENDPOINT_DAG, TEARDOWN_DAG
from slipway.core.errors import Code
from tests.support.callers import calling, marked, timing_pods
from tests.support.commands import run
from tests.support.serving import eventually

pytestmark = pytest.mark.usefixtures("tidy")


@pytest.mark.soak
def test_callers_of_an_endpoint_lose_no_request_and_each_pods_gpu_time_is_counted(stack, tiny):
    client, developer = stack.client, "=dev_fleet"

    def submit(version, **conf):
        conf |= {"submission_id": f"fleet_v{version}", "developer_uid": developer, "endpoint": "fleet"}
        return stack.submit(tiny, **marked(version), **conf)

    def await_version(version):
        eventually(lambda: all(answered[-1:] == [version] for answered in calls.answered))

    with timing_pods(stack.cluster) as lived:
        first = stack.succeed(submit(1))
        assert (first.endpoints, first.submitted_by, first.stress.requests_per_s > 0) == (("fleet",), "admin", True)
        with calling(stack, "fleet") as calls:
            await_version("1")
            second, failing = submit(2, min_replicas=2), submit(3, max_latency_s=1e-6, min_replicas=3)
            assert (stack.succeed(second).replicas.min, stack.end(failing).failure.code) == (2, Code.TOO_SLOW)
            await_version("2")
            assert (len(stack.pods("fleet_v2", "predictor")), client.endpoint("fleet").previous) == (2, "fleet_v1")
            with pytest.raises(ApiError, match="behind the endpoint fleet"):
                client.act("fleet_v2", Action.TEARDOWN)
            assert stack.command("scale", "fleet_v2", 1, "--wait")[1]["replicas"] == {"min": 1, "max": 1, "ready": 1}
            assert len(stack.pods("fleet_v2")) == 1
            assert stack.command("rollback", "fleet", "--wait")[0] == 0
            # At once, while one caller's connection still leads to it.
            assert stack.act("fleet_v2", Action.TEARDOWN).status == "torndown"
            await_version("1")
        assert calls.lost == []
        assert [[version for version, _ in groupby(answered)] for answered in calls.answered] == [["1", "2", "1"]] * 2

        code, ended = stack.command("teardown", "--developer", developer, "--force", "--wait", stdin="y\n")
        assert (code, [each["submission_id"] for each in ended]) == (0, ["fleet_v1"])
    assert {each["name"]: each["serving"] for each in stack.command("endpoints")[1]}["fleet"] is False
    used = {name: client.report(name).gpu_seconds for name in ("fleet_v1", "fleet_v2", "fleet_v3")}
    real = {name: lived[name, "quantizer"] + lived[name, "predictor"] for name in used}
    print("GPU seconds:", used, dict(lived))
    for name, seconds in used.items():
        # Kubernetes gives times in whole seconds, which is more than 5% of a tiny model's shortest pods.
        assert seconds.quantize + seconds.serve == pytest.approx(real[name], rel=0.05, abs=1.5)
    [row] = csv.DictReader(
        io.StringIO(run("slipway", "usage", "--csv", "--developer", developer, env=stack.exports).stdout)
    )
    assert (row["developer_uid"], row["submissions"]) == (f"'{developer}", "3")
    total = float(row["quantize_gpu_seconds"]) + float(row["serve_gpu_seconds"])
    assert total == pytest.approx(sum(real.values()), rel=0.05)
    assert stack.command("delete-endpoint", "fleet", "--wait")[0] == 0
    assert stack.cluster.get(Resource.SERVICE, "fleet-endpoint") is None


@pytest.mark.soak
def test_an_eviction_before_the_gate_and_scaling_under_steady_callers_give_no_false_status(stack, tiny, outside):
    def seen():
        report = stack.client.report("steady_v1")
        return str(report.replicas), report.health.ready, stack.client.endpoint("steady").serving

    def ask_to_evict():
        name = live_pods(stack.pods("steady_v1"))[0]["metadata"]["name"]
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        stack.cluster.call("POST", stack.cluster.path(Resource.POD, name, "eviction"), eviction)

    with stack.holding("stress_check"):
        stack.await_task(
            started := stack.submit(tiny, submission_id="steady_v1", endpoint="steady"), "deploy", "success"
        )
        stack.evict(*stack.pods("steady_v1", "predictor"))
    assert (stack.succeed(started).status, stack.retries(started, "stress_check")) == ("deployed", 0)
    with pytest.raises(ClusterError, match="disruption budget"):
        ask_to_evict()
    with calling(stack, "steady") as calls:
        with stack.node_full():
            scaling = stack.client.scale("steady_v1", 2)
            eventually(lambda: "False" in stack.kubectl("get", "inferenceservice", "steady-v1"))
            assert (stack.sweep(), seen()) == ([], ("1 of 2 ready", True, True))
        stack.succeed(scaling)
        assert seen() == ("2 of 2 ready", True, True)
        stack.succeed(stack.client.scale("steady_v1", 1))
        assert seen() == ("1 of 1 ready", True, True)
    assert (calls.lost, "steady_v1" in outside.pages.read_text()) == ([], False)
    with stack.node_full():
        stack.evict(*live_pods(stack.pods("steady_v1")))
        eventually(lambda: seen() == ("0 of 1 ready", False, False))
    eventually(lambda: seen() == ("1 of 1 ready", True, True))  # With no sweep.
    stack.succeed(stack.client.delete_endpoint("steady"))


@pytest.mark.soak
def test_a_rollback_redeploys_first_and_requests_that_race_converge(stack, tiny):
    old, new, newest = (stack.deploy(tiny, **marked(version)).submission_id for version in (1, 2, 3))
    for name in (old, new):
        stack.succeed(stack.client.promote(name, "race"))
    stack.act(old, Action.DEACTIVATE)
    with calling(stack, "race") as calls:
        assert stack.succeed(stack.client.rollback("race")).submission_id == old
        eventually(lambda: calls.answered[0][-1] == "1")
        runs = [stack.trigger(ENDPOINT_DAG, endpoint="race", submission_id=name) for name in (new, old, new, newest)]
        runs += [stack.trigger(TEARDOWN_DAG, submission_id=name) for name in (old, new)]
        assert list(map(stack.state_at_end, runs))[3] == "success"
        eventually(lambda: all(answered[-1] == "3" for answered in calls.answered))
    assert (calls.lost, stack.client.endpoint("race").submission_id, stack.sweep()) == ([], newest, [])
    stack.succeed(stack.client.delete_endpoint("race"))


def test_a_sweep_repairs_endpoints_and_replicas_that_have_drifted_or_vanished(stack, resident):
    for started in [stack.client.promote(resident.id, name) for name in ("edited", "vanished")]:
        stack.succeed(started)
    before = stack.client.endpoints()
    stack.kubectl("patch", "service", "edited-endpoint", '--patch={"spec": {"selector": {"other": "pods"}}}')
    stack.kubectl("delete", "service", "vanished-endpoint")
    stack.kubectl(
        "patch",
        "inferenceservice",
        "resident-v1",
        "--type=merge",
        '--patch={"spec": {"predictor": {"maxReplicas": 3}}}',
    )
    repairs = ["repair the endpoint edited", "repair the endpoint vanished", "scale inferenceservices/resident-v1 to 1"]
    assert stack.sweep() == repairs
    assert stack.cluster.get(Resource.INFERENCE_SERVICE, "resident-v1")["spec"]["predictor"]["maxReplicas"] == 1
    assert stack.client.endpoints() == before
    for endpoint in before:
        with calling(stack, endpoint.name) as calls:
            eventually(lambda: all(calls.answered))
    code, matched = stack.command("deactivate", "--developer", "dev_resident", "--dry-run")
    assert (code, matched) == (0, [])  # A bulk action leaves it alone.
    for started in [stack.client.delete_endpoint(endpoint.name) for endpoint in before]:
        stack.succeed(started)


def test_a_bulk_action_shows_what_it_would_end_and_ends_nothing_without_a_yes(stack, resident):
    for stdin, code in (("n\n", 1), ("", 2)):
        done = run("slipway", "teardown", "--status", "deployed", "--older-than", "1s", env=stack.exports, stdin=stdin)
        assert (done.returncode, resident.id in done.stderr) == (code, True)
    assert stack.command("teardown", "--older-than", "1d", "--yes") == (0, [])
    assert run("slipway", "teardown", "--developer", "", "--yes", env=stack.exports).returncode == 2
    assert stack.client.report(resident.id).status == "deployed"
