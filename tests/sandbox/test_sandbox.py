"""The sandbox itself, and the chart that it runs under."""

import json
import os
import ssl
import sys
from datetime import UTC, datetime, timedelta

import httpx
import psutil
import pytest

from slipway.client import Started
from slipway.cluster import checks
from slipway.cluster.api import ClusterError, Resource
from slipway.cluster.objects.manifests import inference_service
from slipway.cluster.state.status import judge_service
from slipway.core.errors import Code, SlipwayError
from slipway.settings import Settings
from slipway_sandbox import processes
from slipway_sandbox.certificates import tls_file
from slipway_sandbox.home import SandboxError
from tests.support.plans import TICKET, small_plan, small_pod
from tests.support.serving import eventually
from tests.support.stack import SETTINGS, running_stack


def everyone(stack):
    return [process for name in stack.home.state.processes for process in processes.family(stack.home, name)]


def test_everything_listens_on_loopback_only(stack, resident):
    ours = {process.pid for process in everyone(stack)}
    listening = [each.laddr for each in psutil.net_connections() if each.status == "LISTEN" and each.pid in ours]
    assert len(listening) >= 8
    # MinIO adds IPv6's loopback by itself.
    assert {address.ip for address in listening if address != ("::1", stack.home.port("minio"))} == {"127.0.0.1"}


def test_no_server_lets_a_stranger_in(stack):
    home, trusting = stack.home, ssl.create_default_context(cafile=tls_file(stack.home, "ca"))
    for name in ("etcd", "etcd_peer", "node"):
        with pytest.raises(httpx.TransportError):
            httpx.get(f"{home.url(name, 'https')}/version", verify=trusting)
    assert httpx.get(f"{home.url('kubernetes', 'https')}/api", verify=trusting).status_code == 401
    assert httpx.get(home.url("minio")).status_code == 403
    assert home.path.stat().st_mode & 0o077 == 0


def rights_of(stack, account):
    review = {
        "apiVersion": "authorization.k8s.io/v1",
        "kind": "SelfSubjectRulesReview",
        "spec": {"namespace": "slipway"},
    }
    options = ["--filename=-", "--output=json", "--validate=false", f"--as=system:serviceaccount:airflow:{account}"]
    rules = json.loads(stack.kubectl("create", *options, stdin=json.dumps(review)))["status"]["resourceRules"]
    verbs = {}
    for rule in rules:
        for name in rule["resources"]:
            verbs.setdefault(" ".join([name, *rule.get("resourceNames", ())]), set()).update(rule["verbs"])
    # Everyone may ask about their own rights.
    return {name: " ".join(sorted(each)) for name, each in verbs.items() if not name.startswith("self")}


def test_airflow_runs_under_the_charts_role_in_a_restricted_namespace(stack):
    config = json.loads((stack.home.path / "airflow/kubeconfig").read_text())
    token = f"--token={config['users'][0]['user']['token']}"
    assert "system:serviceaccount:airflow:airflow-worker" in stack.kubectl("auth", "whoami", token)
    with pytest.raises(SandboxError, match="Forbidden"):
        stack.kubectl("get", "secrets", token)
    assert rights_of(stack, "airflow-worker") == {
        "pods": "create delete get list",
        "pods/log": "get",
        "events": "list watch",
        "secrets slipway-hub-users": "get patch",  # In the sandbox it is the API server's account too.
        "services": "create delete get patch",
        "inferenceservices": "create delete get list patch",
        "poddisruptionbudgets": "create delete list",
    }
    assert rights_of(stack, "airflow-api-server") == {
        "pods": "list",
        "pods/log": "get",
        "secrets slipway-hub-users": "get patch",
    }
    lax = small_pod("lax")
    del lax["spec"]["securityContext"]
    with pytest.raises(ClusterError, match="restricted"):
        checks.dry_run(stack.cluster, Resource.POD, lax)


@pytest.mark.skipif("SLIPWAY_KSERVE_CRD" not in os.environ, reason="SLIPWAY_KSERVE_CRD does not name KServe's own CRD")
@pytest.mark.parametrize("mode", ["Standard", "Knative"])
def test_kserves_own_crd_accepts_a_gpu_service_strictly(stack, mode):
    placement = {"predictor_node_selector": {"a": "b"}, "predictor_tolerations": [{"key": "gpu", "operator": "Exists"}]}
    settings = Settings(deployment_mode=mode, predictor_priority_class="low", image_pull_secrets=["s"], **placement)
    settings = settings.model_copy(update={"prometheus_url": "http://prometheus"})
    manifest = inference_service("strict", small_plan(), "s3://b/spec.json", "token", TICKET, settings)
    assert stack.cluster.create(Resource.INFERENCE_SERVICE, manifest, dry_run=True)["spec"] == manifest["spec"]
    manifest["spec"]["predictor"]["minReplica"] = 1
    with pytest.raises(ClusterError, match="unknown field"):
        checks.dry_run(stack.cluster, Resource.INFERENCE_SERVICE, manifest)


def test_what_does_not_fit_stays_pending_and_the_node_refuses_what_it_cannot_honour(stack):
    gpu, aliased, hungry = (small_pod(name) for name in ("gpu", "aliased", "hungry"))
    gpu["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] = "1"
    aliased["spec"]["hostname"] = "other"
    hungry["spec"]["containers"][0] |= {
        "command": ["sleep", "600"],
        "args": [],
        "resources": {"limits": {"memory": "1"}},
    }
    for manifest, said in (
        (gpu, "Insufficient nvidia.com/gpu"),
        (aliased, "cannot honour hostname"),
        (hungry, "OOMKilled"),
    ):
        name = stack.cluster.create(Resource.POD, manifest)["metadata"]["name"]
        eventually(lambda name=name, said=said: said in json.dumps(stack.cluster.get(Resource.POD, name)["status"]))
        assert stack.cluster.get(Resource.POD, name)["status"]["phase"] == ("Pending" if name == "gpu" else "Failed")
        stack.kubectl("delete", "pod", name)


DETACHING = """
import setproctitle, subprocess, sys, time
if len(sys.argv) == 2:
    subprocess.run([sys.executable, "-c", sys.argv[1], "as", "child"], process_group=0)
setproctitle.setproctitle("an engine with a title that is longer than its command " * 100)
time.sleep(600)
"""


def test_a_killed_pod_leaves_no_process_even_one_that_detached_and_renamed_itself_as_vllm_does(stack):
    pod = small_pod("detaching")
    python = f"/{sys.executable}"  # The node would take a path that starts with /tmp for the pod's own.
    pod["spec"]["containers"][0] |= {"command": [python, "-c", DETACHING, DETACHING], "args": []}
    made = stack.cluster.create(Resource.POD, pod)
    [engine] = eventually(
        lambda: [each for each in processes.family(stack.home, "node") if each.name().startswith("an engine")]
    )
    assert processes.MARK in engine.environ()  # By which `down` finds it, if the node was killed first.
    stack.cluster.delete(Resource.POD, made, gracePeriodSeconds=0)
    eventually(lambda: not engine.is_running() or engine.status() == "zombie", 20)


def test_a_component_that_ends_while_it_is_awaited_is_started_anew(stack):
    with stack.without("node"):
        processes.start(stack.home, processes.Component("node", ["sleep", "2"], bool))
    assert "slipway_sandbox.node.main" in processes.find(stack.home, "node").cmdline()


def test_a_service_whose_autoscaler_cannot_be_made_is_reported_as_kserve_does(stack):
    settings = Settings(predictor_device="cpu", prometheus_url="http://prometheus", predictor_image="missing:1")
    with pytest.raises(SlipwayError, match="Install KEDA"):
        checks.check_autoscaler(stack.cluster, settings)
    manifest = inference_service("no-keda", small_plan(), "s3://b/spec.json", "token", TICKET, settings)
    made = stack.cluster.create(Resource.INFERENCE_SERVICE, manifest)
    try:
        eventually(lambda: "status" in stack.cluster.get(Resource.INFERENCE_SERVICE, "no-keda"))
        service, soon = (
            stack.cluster.get(Resource.INFERENCE_SERVICE, "no-keda"),
            datetime.now(UTC) + timedelta(minutes=1),
        )
        error = judge_service(service, [], 300, soon, settings).error
        assert (error.code, error.retryable, "ScaledObject" in error.message) == (Code.CLUSTER_NOT_READY, False, True)
    finally:
        stack.cluster.delete(Resource.INFERENCE_SERVICE, made)
    eventually(lambda: "no-keda" not in stack.kubectl("get", "deployments,replicasets,services,pods"))


@pytest.mark.usefixtures("vllm", "plain")
def test_a_tiny_model_goes_from_trigger_to_deployed_on_real_vllm(stack, tiny):
    with stack.reconfigured(SLIPWAY_PREDICTOR_ENGINE="vllm"), stack.tidying():
        report = stack.deploy(tiny, profile="none")
        assert "vllm: " in stack.log(Started(dag_id="deploy_submission", run_id=report.run_id), "deploy")
        assert report.stress.drift < 0.05
        assert len(stack.answers(report.submission_id).candidates) == 2


def test_plain_up_keeps_the_data_and_the_services_and_runs_tasks_without_celery(stack, resident, plain):
    assert (stack.url.endswith("/airflow"), processes.find(stack.home, "worker")) == (False, None)
    assert stack.answers(resident.id).candidates
    assert stack.sweep() == []
    test_everything_listens_on_loopback_only(stack, resident)


@pytest.mark.soak
def test_down_leaves_no_process_and_up_brings_the_data_and_the_services_back(stack, resident):
    before, report = everyone(stack), stack.steady_report(resident.id)
    stack.sandbox.down()
    try:
        assert [process for process in before if process.is_running() and process.status() != "zombie"] == []
    finally:
        stack.up()
    assert stack.steady_report(resident.id) == report
    assert stack.answers(resident.id).candidates


DEPLOY_ON_THE_RELEASE = """
import json, sys
from types import SimpleNamespace
from tests.support.stack import running_stack

with running_stack(sys.argv[1], json.loads(sys.argv[2])) as stack:
    print(stack.deploy(SimpleNamespace(name=sys.argv[3]), submission_id="kept_v1").service.url)
"""


@pytest.mark.soak
def test_a_sandbox_of_the_release_comes_up_with_its_service_at_the_same_address(servers, release, hub, tiny, tmp_path):
    environment = SETTINGS | {"HF_ENDPOINT": hub.url}
    url = release.python(DEPLOY_ON_THE_RELEASE, tmp_path, json.dumps(environment), tiny.name).split()[-1]
    with running_stack(tmp_path, environment) as stack:
        assert (stack.sweep(), stack.sql("SELECT url FROM slipway_services")) == ([], [(url,)])
        through_gateway = f"{stack.client.report('kept_v1').service.url}/v1/models/default:predict"
        assert httpx.post(through_gateway, json={"instances": ["Hi"]}, headers=stack.with_key, timeout=60).is_success
        assert (len(stack.pods()), len(stack.answers("kept_v1").candidates)) == (1, 2)
