"""helm, `slipway secrets` and `slipway doctor`, against the sandbox's API server."""

import base64
import json
import os
import shutil
from contextlib import contextmanager

import httpx
import pytest
import yaml
from kubernetes.config import new_client_from_config_dict

from slipway.cluster import checks
from slipway.cluster.api import Cluster, Resource
from slipway.cluster.hub_tokens import read_token, write_token
from slipway.cluster.objects.manifests import inference_service
from slipway.core.errors import SlipwayError
from slipway.installation.rights import rights_of
from slipway.installation.site import read_site
from slipway.installation.values import airflow_values
from slipway.settings import Settings
from slipway.storage.s3 import S3Store
from slipway_sandbox.certificates import kubeconfig
from slipway_sandbox.home import SandboxError
from slipway_sandbox.installer import PREFIX
from slipway_sandbox.provisioning import helm, install_chart
from tests.support.callers import calling
from tests.support.commands import slipway_json
from tests.support.plans import TICKET, small_plan
from tests.support.release import Release
from tests.support.serving import eventually
from tests.support.sites import EVERYTHING, keys_of, rendered


def site_of(stack):
    return read_site((stack.home.path / "site.json").read_bytes())


def gateway_once_rolled_out(stack):
    stack.kubectl("rollout", "status", "deployment/slipway-gateway", "--timeout=180s")
    return json.loads(stack.kubectl("get", "deployment/slipway-gateway", "-ojson"))["spec"]["template"]["spec"][
        "containers"
    ][0]


def install_as_the_release_did(stack, folder):
    stack.kubectl("delete", "serviceaccounts,networkpolicies", "--selector=app.kubernetes.io/part-of=slipway")
    for kind in ("namespace/slipway", "secret/slipway-hub-users", "pv/slipway-cache", "pvc/slipway-cache"):
        stack.kubectl("annotate", kind, "meta.helm.sh/release-name-", "meta.helm.sh/release-namespace-")
        stack.kubectl("label", kind, "app.kubernetes.io/managed-by-")
    login = f"--from-literal=SLIPWAY_LEDGER_URL={stack.home.database_url('slipway')}"
    stack.kubectl("create", "secret", "generic", "slipway-gateway", login)
    for part in ("kubernetes", "cache"):
        stack.kubectl("apply", "-k", str(folder / "deploy" / part))
    stack.kubectl("annotate", "serviceaccount/slipway-predictor", "eks.amazonaws.com/role-arn=theirs")


def test_the_chart_uninstalls_adopts_the_releases_manifests_upgrades_and_rolls_back(stack, tiny, tidy, tmp_path):
    site, report = site_of(stack), stack.deploy(tiny, endpoint="kept")
    write_token(stack.cluster, "grace", "her-own-token")

    def kept():
        pods = [pod["metadata"]["uid"] for pod in stack.pods()]
        return (
            stack.objects(),
            pods,
            read_token(stack.cluster, "grace"),
            stack.client.report(report.submission_id).status,
        )

    before = kept()
    try:
        helm(stack.home, "uninstall", "slipway", "--wait")
        left = stack.kubectl("get", "deployments,daemonsets,roles,networkpolicies,serviceaccounts,pvc", "-oname")
        assert ("slipway-gateway" in left, "role.rbac" in left, "daemonset" in left) == (False, False, False)
        assert all(name in left for name in ("slipway-predictors", "serviceaccount/slipway-predictor", "slipway-cache"))
        assert kept() == before

        install_as_the_release_did(stack, Release(tmp_path, "02600d8").folder)
        assert gateway_once_rolled_out(stack)["envFrom"] == [{"secretRef": {"name": "slipway-gateway"}}]
        eventually(lambda: httpx.get(stack.home.url("gateway")).is_success)
        with calling(stack, "kept") as calls:
            install_chart(stack.home, site, "--wait")
            assert '"slipway-gateway"' not in json.dumps(gateway_once_rolled_out(stack))
            stack.kubectl("delete", "secret", "slipway-gateway")
            install_chart(stack.home, site, "--wait", "--set=gateway.resources.limits.memory=3Gi")
            assert gateway_once_rolled_out(stack)["resources"]["limits"] == {"memory": "3Gi"}
            helm(stack.home, "rollback", "slipway", "--wait")
            with pytest.raises(SandboxError, match="A setting is wrong"):  # The migration's own words.
                install_chart(
                    stack.home, site, "--set=settings.SLIPWAY_IDLE_S=soon,gateway.resources.limits.memory=4Gi"
                )
            assert gateway_once_rolled_out(stack)["resources"]["limits"] == {"memory": "2Gi"}
            eventually(lambda: len(stack.cluster.find(Resource.POD, {"slipway/role": "gateway"})) == 2)
        assert (calls.lost, min(map(len, calls.answered)) > 20, kept()) == ([], True, before)
        assert "role-arn: theirs" in stack.kubectl("get", "serviceaccount/slipway-predictor", "-oyaml")
        assert stack.sql("SELECT 1 FROM pg_stat_activity WHERE usename = 'slipway_gateway'")
    finally:
        write_token(stack.cluster, "grace", None)
        stack.up()
        stack.succeed(stack.client.delete_endpoint("kept"))


def test_the_api_server_takes_every_object_of_a_site_that_uses_everything(stack, tmp_path):
    ours = {"namespace": "slipway", "airflow_namespace": "airflow"}
    objects = [each for each in rendered(EVERYTHING | ours, tmp_path).values() if "coreos" not in each["apiVersion"]]
    options = "--server-side", "--force-conflicts", "--dry-run=server", "--validate=strict", "--warnings-as-errors"
    assert len(stack.kubectl("apply", *options, "-f-", stdin=yaml.safe_dump_all(objects)).splitlines()) == len(objects)
    on_knative = inference_service("a", small_plan(), "s3://b/c", "", TICKET, Settings(deployment_mode="Knative"))
    checks.dry_run(stack.cluster, Resource.POD, checks.pod_of(on_knative))


def test_secrets_makes_all_that_both_charts_name_and_changes_only_what_is_given_again(stack, tmp_path):
    record = EVERYTHING | {"webhook_url": "https://portal.example.com"}
    (file := tmp_path / "site.json").write_text(json.dumps(record))
    env = {
        "KUBECONFIG": str(stack.home.kubeconfig),
        "PATH": f"{PREFIX}/bin:{os.environ['PATH']}",
        "HOME": str(tmp_path),
    }
    given = {"LEDGER_URL": "postgresql://owner:p%40ss@db:5432/ledger?sslmode=require", "WEBHOOK_SECRET": "whsec_YQ=="}
    given |= {"AIRFLOW_DATABASE_URL": "postgresql://airflow:a@db/airflow", "HUB_TOKEN": "token"}
    for role in ("AIRFLOW", "INSPECTOR", "QUANTIZER", "PREDICTOR", "GATEWAY"):
        given |= {f"{role}_ACCESS_KEY_ID": role, f"{role}_SECRET_ACCESS_KEY": "secret"}

    def stored():
        items = json.loads(stack.kubectl("get", "secrets", "--all-namespaces", "-ojson"))["items"]
        return {
            (each["metadata"]["namespace"], each["metadata"]["name"], key): base64.b64decode(value).decode()
            for each in items
            if each["metadata"]["namespace"] in ("models", "flows")
            for key, value in each.get("data", {}).items()
        }

    for changes, named in (
        ({"GATEWAY_ACCESS_KEY_ID": ""}, "GATEWAY_ACCESS_KEY_ID"),
        ({"LEDGER_URL": "postgresql://a:b/c@d/e"}, "percent"),
    ):
        code, said = slipway_json("secrets", file, env=env | given | changes, stdin="")
        assert (code, named in said["failure"]["remedy"], stored()) == (1, True, {})
    assert slipway_json("secrets", file, env=env | given)[0] == 0
    first, site = stored(), read_site(file.read_bytes())
    password = first["flows", "slipway-ledger", "gateway-password"]
    narrow = f"postgresql://ledger_gateway:{password}@db:5432/ledger?sslmode=require"
    assert first["models", "slipway-gateway-ledger", "connection"] == narrow
    assert not any("p%40ss" in value for (namespace, *_), value in first.items() if namespace == "models")
    named = json.dumps(
        [
            list(rendered(record, tmp_path / "site").values()),
            airflow_values(site),
            site.settings.model_dump(mode="json"),
        ]
    )
    assert [name for _, name, _ in first if name not in named] == []
    assert len({name for _, name, _ in first}) == 12
    assert slipway_json("secrets", file, env=env | {"GATEWAY_SECRET_ACCESS_KEY": "new"}, stdin="")[0] == 0
    assert stored() == first | {("models", "slipway-gateway-s3", "AWS_SECRET_ACCESS_KEY"): "new"}


@contextmanager
def patched(stack, name, changes):
    before = json.loads(stack.kubectl("get", name, "-ojson"))
    stack.kubectl("patch", name, "--type=merge", "-p", json.dumps(changes))
    try:
        yield
    finally:
        stack.kubectl("patch", name, "--type=merge", "-p", json.dumps({key: before[key] for key in changes}))


def failures_of_doctor(stack, **variables):
    S3Store(stack.s3, "s3://team-models", Settings()).create_bucket()
    code, found = slipway_json("doctor", env={"SLIPWAY_HOME": str(stack.home.path)} | variables)
    failed = {each["name"]: f"{each['message']} {each['remedy']}" for each in found["checks"] if not each["ok"]}
    assert (code, found["warnings"]) == (3 if failed else 0, [])
    return failed


def test_doctor_passes_a_sound_installation_and_gives_each_fault_its_remedy(stack, resident, tidy):
    assert failures_of_doctor(stack) == {}
    settings = site_of(stack).settings
    to_read_specs = rights_of("predictor", settings)[-1]
    keys = keys_of(stack.home, "predictor", settings, without=to_read_specs)
    data = {name: base64.b64encode(value.encode()).decode() for name, value in keys.items()}
    faults = {"SLIPWAY_QUANTIZER_IMAGE": "missing:1", "SLIPWAY_LEDGER_CONN_ID": "none", "SLIPWAY_ADMINS": "[]"}
    with patched(stack, "secret/slipway-predictor-s3", {"data": data}):
        failed = failures_of_doctor(
            stack, SLIPWAY_DEPLOYMENT_MODE="Knative", SLIPWAY_INSPECTOR_S3_SECRET="none", **faults
        )
    assert failed.keys() == {
        *("admins", "ledger", "gateway's role", "gateway", "knative", "predictor in S3"),
        *("quantizer image", "quantizer in S3", "inspector image", "inspector in S3"),
    }
    assert "slipway-predictor-s3 lacks s3:GetObject on slipway-models/slipway/specs/*." in failed["predictor in S3"]
    assert ("`quantizer_image`" in failed["quantizer image"], "slipway secrets" in failed["inspector image"]) == (
        True,
        True,
    )
    failed = failures_of_doctor(stack, SLIPWAY_NAMESPACE="missing", SLIPWAY_MODEL_BUCKET="not-ours")
    assert ("namespace missing" in failed["permissions"], "not-ours" in failed["buckets"]) == (True, True)


@pytest.mark.skipif(shutil.which("nvidia-smi") is not None, reason="This machine has a GPU.")
def test_doctor_finds_that_a_node_which_offers_a_gpu_has_none(stack):
    def offer(count):
        room = {"nvidia.com/gpu": count}
        stack.cluster.call("PATCH", "/api/v1/nodes/sandbox/status", {"status": {"capacity": room, "allocatable": room}})

    offer("1")
    try:
        failed = failures_of_doctor(stack, SLIPWAY_QUANTIZER_GPUS="1")
    finally:
        offer(None)
    assert list(failed) == ["quantizer's GPU"]
    assert "`quantizer_gpus: 0`" in failed["quantizer's GPU"]


def test_each_right_that_airflows_role_lacks_in_the_cluster_is_named(stack):
    rules = json.loads(stack.kubectl("get", "role/slipway-airflow", "-ojson"))["rules"]
    stack.kubectl("create", "serviceaccount", "tried")
    stack.kubectl("create", "role", "tried", "--verb=get", "--resource=pods")
    stack.kubectl("create", "rolebinding", "tried", "--role=tried", "--serviceaccount=slipway:tried")
    token = stack.kubectl("create", "token", "tried").strip()
    cluster = Cluster(new_client_from_config_dict(kubeconfig(stack.home, token, "slipway")), "slipway")

    def is_named(right):
        with pytest.raises(SlipwayError) as raised:
            checks.check_rights(cluster)
        return f"may not {right} in it" in raised.value.message

    try:
        for rule, verb in [(each, verb) for each in rules for verb in each["verbs"]]:
            others = [rule | {"verbs": [each]} for each in rule["verbs"] if each != verb]
            path = "/apis/rbac.authorization.k8s.io/v1/namespaces/slipway/roles/tried"
            stack.cluster.call("PATCH", path, {"rules": others + [each for each in rules if each != rule]})
            right = f"{verb} {'/'.join(rule['resources'] + rule.get('resourceNames', []))}"
            eventually(lambda right=right: is_named(right), 20, 0.05)
    finally:
        stack.kubectl("delete", "serviceaccount,role,rolebinding", "tried")
