"""`slipway init`: the site file, and what is written from it."""

import json
import shlex
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from slipway import __version__
from slipway.core.errors import SlipwayError
from slipway.installation.folder import remaining_steps, write_folder
from slipway.installation.site import ROLES, read_site, site_of
from slipway.installation.values import airflow_values, slipway_values
from slipway.settings import Settings
from slipway_sandbox.node.launch import expand
from tests.support.cases import ROOT
from tests.support.commands import slipway_json
from tests.support.sites import EVERYTHING, LEAST

FILE = "# Zoë's site\nregistry: registry.example.com/ml\nbucket: acme-slipway\nadmins: [ada]\n"
IRSA = {role: f"arn:aws:iam::111122223333:role/{role}" for role in ROLES}


def as_airflow_reads(record, monkeypatch):
    for variable in airflow_values(site_of(record))["env"]:
        monkeypatch.setenv(variable["name"], expand(variable["value"], {"HOME": "/home"}))
    return Settings.load()


def test_three_values_give_airflow_its_images_bucket_and_admins(monkeypatch):
    settings = as_airflow_reads(LEAST, monkeypatch)
    assert settings.predictor_image == f"registry.example.com/ml/slipway-predictor:{__version__}"
    assert (settings.model_bucket, settings.reward_bucket, settings.admins) == (
        "acme-slipway",
        "acme-slipway",
        ("ada",),
    )
    assert (settings.inspector_service_account, settings.quantizer_s3_secret) == ("slipway-inspector", None)


def test_any_setting_reaches_airflow_as_it_was_meant(monkeypatch):
    more = """
        sources: s3://team-models/{user}/, s3://common/
        SLIPWAY_PORTALS: '["portal"]'
        owners_only: no
        idle_s: 60
        default_formatter: chatml
        labels: {cost-center: 010, note: $(HOME) costs $$5}
        predictor_tolerations: [{key: gpu, operator: Exists, tolerationSeconds: 30}]
        prometheus_url:
    """
    site = read_site((FILE + more.replace("\n        ", "\n")).encode())
    settings = as_airflow_reads(LEAST | site.given, monkeypatch)
    assert (settings.sources, settings.portals) == (("s3://team-models/{user}/", "s3://common/"), ("portal",))
    assert (settings.owners_only, settings.idle_s, settings.prometheus_url) == (False, 60, None)
    assert settings.labels == {"cost-center": "010", "note": "$(HOME) costs $$5"}
    assert settings.predictor_tolerations == ({"key": "gpu", "operator": "Exists", "tolerationSeconds": 30},)
    assert "<|im_start|>" in settings.default_formatter.user_template


def test_the_variables_of_whoever_runs_it_change_nothing(monkeypatch):
    monkeypatch.setenv("SLIPWAY_NAMESPACE", "mine")
    monkeypatch.setenv("HF_ENDPOINT", "http://127.0.0.1:1")
    assert (site_of(LEAST).settings.namespace, slipway_values(site_of(LEAST))["network"]["egress"]) == ("slipway", [])


@pytest.mark.parametrize(
    "data",
    [
        *(FILE.encode(codec) for codec in ("utf-8-sig", "utf-16")),
        FILE.replace("\n", "\r\n").encode(),
        f"---\n{FILE}".replace("[ada]", "\n  - ada").encode(),
        FILE.replace("[ada]", "ada").encode(),
        json.dumps(LEAST).encode(),
    ],
)
def test_a_file_is_the_same_however_it_was_saved(data):
    assert read_site(data).variables == site_of(LEAST).variables


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"bucket": None}, "lacks `bucket`"),
        ({"admins": []}, "`admins` names nobody"),
        ({"bucket": "s3://acme"}, "without s3://"),
        ({"registry": "https://registry.example.com"}, "registry: it should look like"),
        ({"source": ["s3://a/"]}, "Did you mean sources?"),
        ({"settings": {"idle_s": 1}}, "top level"),
        ({"idle_s": "soon"}, "SLIPWAY_IDLE_S"),
        ({"SLIPWAY_ADMINS": ["eve"]}, "twice"),
        ({"sources": ["s3://acme-slipway/mine/"]}, "own bucket"),
        ({"sources": ["s3://team/a*/"]}, "without *"),
        ({"namespace": "airflow"}, "must differ"),
        ({"eks_cluster": "prod", "s3_keys": "true"}, "Choose one"),
        ({"s3_roles": {"airflow": IRSA["airflow"]}}, "needs each"),
        ({"inspector_service_account": "default"}, "none may be `default`"),
        ({"ingress_class": "nginx"}, "needs a `gateway_url`"),
        ({"egress": ["10.0.0.0/8"]}, "end in a port"),
        ({"s3_kms_key_id": "alias/models"}, "ARN"),
        ({"airflow_url": "https://example.com/{{ .Values }}"}, "airflow_url"),
    ],
)
def test_a_mistake_is_named(changes, said):
    with pytest.raises(SlipwayError) as raised:
        site_of(LEAST | changes)
    assert said in str(raised.value)


@given(
    st.dictionaries(
        st.sampled_from([*EVERYTHING, "s3_roles", "s3_keys", "hub_endpoint", "labels", "default_reward_repo"]),
        st.recursive(
            st.none() | st.text("a:/[{.*1 ", max_size=6) | st.sampled_from(["http://[", "http://a:b", "s3://abc/"]),
            lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("a"), inner),
            max_leaves=3,
        ),
        max_size=2,
    )
)
def test_any_values_are_taken_or_refused_with_a_remedy(changes):
    try:
        site = site_of(LEAST | changes)
    except SlipwayError as error:
        assert error.remedy  # noqa: PT017
    else:
        assert slipway_values(site)["settings"]["SLIPWAY_ADMINS"]


@pytest.mark.parametrize(
    "line",
    [
        "webhook_secret: hunter2",
        "SLIPWAY_LEDGER_URL: postgresql://slipway:hunter2@db/slipway",
        "hub_endpoint: https://ada:hunter2@mirror.example.com",
        "aws_secret_access_key: hunter2",
        "annotations: {token: hf_hunter2hunter2hunter2hunter2hunter2}",
    ],
)
def test_a_secret_in_the_file_is_refused_and_is_neither_written_nor_shown(line, tmp_path):
    (file := tmp_path / "site.yaml").write_text(FILE + line)
    code, said = slipway_json("init", file, tmp_path / "site")
    assert (code, "hunter2" in json.dumps(said), (tmp_path / "site").exists()) == (1, False, False)


def test_airflows_values_leave_no_default_login_database_or_generated_key():
    values = airflow_values(site_of(LEAST))
    assert (values["createUserJob"]["enabled"], values["postgresql"]["enabled"]) == (False, False)
    assert {values[name] for name in ("jwtSecretName", "apiSecretKeySecretName", "fernetKeySecretName")} == {
        "airflow-keys"
    }


def test_every_image_that_the_values_name_is_built_from_a_dockerfile_that_exists(tmp_path):
    write_folder(site := site_of(LEAST), tmp_path)
    targets = json.loads((tmp_path / "images.json").read_text())["target"].values()
    named = {*slipway_values(site)["images"].values(), site.settings.quantizer_image, site.settings.predictor_image}
    assert {tag for each in targets for tag in each["tags"]} == named
    assert all((ROOT / each["dockerfile"]).is_file() for each in targets)


def test_with_irsa_each_of_airflows_three_accounts_has_its_role():
    values = airflow_values(site_of(LEAST | {"s3_roles": IRSA}))
    for component in (values["workers"]["celery"], values["apiServer"], values["triggerer"]):
        assert component["serviceAccount"]["annotations"] == {"eks.amazonaws.com/role-arn": IRSA["airflow"]}


def test_a_key_in_kms_is_used_to_write_only_by_those_who_write(tmp_path):
    write_folder(site_of(LEAST | {"s3_kms_key_id": "arn:aws:kms:eu-west-1:111122223333:key/1"}), tmp_path)
    last = {role: json.loads((tmp_path / f"policies/{role}.json").read_text())["Statement"][-1] for role in ROLES}
    assert {role for role in ROLES if last[role]["Action"] == ["kms:Decrypt"]} == {"inspector", "predictor"}


def test_running_it_again_replaces_its_own_files_and_no_others(tmp_path):
    write_folder(site_of(LEAST), tmp_path)
    for name in ("mine.yaml", "chart/templates/outdated.yaml"):
        (tmp_path / name).touch()
    write_folder(site_of(EVERYTHING), tmp_path)
    found = [(tmp_path / name).exists() for name in ("mine.yaml", "chart/templates/outdated.yaml", "eks-roles.json")]
    assert found == [True, False, False]
    assert yaml.safe_load((tmp_path / "slipway-values.yaml").read_text())["airflow"] == {"namespace": "flows"}
    (tmp_path / "slipway-values.yaml").unlink()
    with pytest.raises(SlipwayError, match="did not write"):
        write_folder(site_of(LEAST), tmp_path)


@given(st.text(st.characters(codec="ascii", min_codepoint=32), min_size=1, max_size=12))
def test_names_and_paths_stay_single_words_in_the_commands(text):
    steps = remaining_steps(site_of(LEAST | {"admins": [text]}), Path(f"a{text}z"), Path(f"b{text}z"))
    words = [word for step in steps for word in shlex.split(step.command)]
    assert {f"--username={text}", str(Path(f"a{text}z")), str(Path(f"b{text}z/eks-roles.json"))} <= set(words)
