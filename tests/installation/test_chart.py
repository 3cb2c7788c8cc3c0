"""The chart, as real helm renders it."""

import json
import re
import subprocess

import pytest
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st

from slipway import __version__
from slipway.bundled import DEPLOY
from slipway.installation.folder import CHART_VALUES, write_folder
from slipway.installation.site import SECRET_SETTINGS, site_of
from slipway.settings import Settings
from slipway_sandbox.installer import program
from slipway_sandbox.node.launch import expand
from tests.support.commands import checked
from tests.support.sites import EVERYTHING, LEAST, rendered

pytestmark = pytest.mark.usefixtures("servers")
CHART = DEPLOY / "chart"


def variables_of_the_migration(objects):
    [job] = (each for (kind, _), each in objects.items() if kind == "Job")
    [container] = job["spec"]["template"]["spec"]["containers"]
    return {each["name"]: expand(each["value"], {"HOME": "/"}) for each in container["env"] if "value" in each}


def callers_of_predictors(objects):
    [rule] = objects["NetworkPolicy", "slipway-predictors"]["spec"]["ingress"]
    return rule["from"][1]["namespaceSelector"]["matchExpressions"][0]["values"]


@pytest.mark.parametrize("record", [LEAST, EVERYTHING], ids=["least", "everything"])
def test_helm_lint_passes(record, tmp_path):
    write_folder(site_of(record), tmp_path)
    assert "0 chart(s) failed" in checked(program("helm"), "lint", "--strict", CHART, "-f", tmp_path / CHART_VALUES)


def test_the_charts_values_are_held_to_the_settings():
    values, schema = (yaml.safe_load((CHART / name).read_text()) for name in ("values.yaml", "values.schema.json"))
    names = [f"SLIPWAY_{name.upper()}" for name in Settings.model_fields if name not in SECRET_SETTINGS]
    assert sorted(schema["properties"]["settings"]["propertyNames"]["enum"]) == sorted(names)
    assert Settings.from_variables(values["settings"]).model_dump() == Settings().model_dump()
    read = {name for path in CHART.glob("templates/*") for name in re.findall(r"settings\.(\w+)", path.read_text())}
    assert read <= values["settings"].keys()
    about = yaml.safe_load((CHART / "Chart.yaml").read_text())
    versions = about["version"], about["appVersion"], *(each.partition(":")[2] for each in values["images"].values())
    assert set(versions) == {__version__}


@pytest.mark.parametrize("wrong", ["gateway.replica=3", "settings.SLIPWAY_IDLE=a", "settings.SLIPWAY_WEBHOOK_SECRET=a"])
def test_the_schema_refuses_a_misspelt_value_and_a_secret(wrong):
    done = subprocess.run([program("helm"), "template", CHART, "--set", wrong], capture_output=True, text=True)
    assert (done.returncode, wrong.partition("=")[0].rpartition(".")[2] in done.stderr) == (1, True)


def test_by_default_only_the_gateway_and_airflow_may_call_predictors(tmp_path):
    objects = rendered(LEAST, tmp_path)
    assert callers_of_predictors(objects) == ["airflow"]
    assert {kind for kind, _ in objects}.isdisjoint({"Ingress", "DaemonSet", "PodMonitor", "PersistentVolume"})
    assert "serving.knative.dev" not in json.dumps(list(objects.values()))


def test_a_sites_names_are_used_everywhere(tmp_path):
    objects = rendered(EVERYTHING, tmp_path)
    places = {each["metadata"].get("namespace") for (kind, _), each in objects.items() if kind != "Job"}
    assert (places, objects["Job", "models-migration"]["metadata"]["namespace"]) == ({None, "models"}, "flows")
    assert {each["namespace"] for each in objects["RoleBinding", "slipway-airflow"]["subjects"]} == {"flows"}
    assert callers_of_predictors(objects) == [
        "flows",
        "knative-serving",
        "istio-system",
        "kourier-system",
        "monitoring",
    ]
    assert [
        (rule["to"], rule["ports"][-1]) for rule in objects["NetworkPolicy", "slipway-egress"]["spec"]["egress"][3:]
    ] == [
        ([{"ipBlock": {"cidr": "10.0.8.0/24"}}], {"protocol": "TCP", "port": 443}),
        ([{"ipBlock": {"cidr": "10.96.0.10/32"}}], {"protocol": "UDP", "port": 53}),
        (
            [{"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "storage"}}}],
            {"protocol": "TCP", "port": 9000},
        ),
    ]
    assert objects["Ingress", "slipway-gateway"]["spec"]["rules"][0]["host"] == "models.example.com"
    assert objects["PodMonitor", "slipway-gateway"]["metadata"]["labels"]["release"] == "prometheus"
    tidier = objects["DaemonSet", "slipway-cache"]["spec"]["template"]["spec"]
    assert tidier["volumes"][0]["persistentVolumeClaim"]["claimName"] == "models-cache"
    assert ("PersistentVolumeClaim", "models-cache") in objects
    assert tidier["imagePullSecrets"] == [{"name": "pull"}]


def test_on_eks_every_account_that_the_chart_makes_or_binds_gets_an_identity(tmp_path):
    objects = rendered(LEAST | {"quantizer_service_account": "builder"}, tmp_path)
    accounts = {("slipway", name) for kind, name in objects if kind == "ServiceAccount"}
    accounts |= {(each["namespace"], each["name"]) for found in objects.values() for each in found.get("subjects", ())}
    resources = [
        each["Properties"] for each in json.loads((tmp_path / "eks-roles.json").read_text())["Resources"].values()
    ]
    assert {(each["Namespace"], each["ServiceAccount"]) for each in resources if "RoleArn" in each} == accounts
    assert (len(accounts), ("slipway", "builder") in accounts) == (7, True)


@settings(max_examples=8)
@given(st.text("{}.\"'\\\n#:$()HOME é😀", min_size=1, max_size=12))
@example("{{ .Release.Name }} $(HOME) $$")
@example("1e3")
@example("y")
def test_a_sites_text_stays_text(tmp_path_factory, text):
    record = EVERYTHING | {"gpu_resource": text, "annotations": {"a": text}, "ingress_annotations": {"a": text}}
    objects = rendered(record, tmp_path_factory.mktemp("site"))
    read = Settings.from_variables(variables_of_the_migration(objects))
    assert (read.gpu_resource, read.annotations) == (text, {"a": text})
    assert objects["Ingress", "slipway-gateway"]["metadata"]["annotations"]["a"] == text
