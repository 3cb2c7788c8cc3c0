"""The docs and the packaging, held to the code."""

import json
import re
import tomllib

import pytest
import yaml

from slipway import __version__, settings
from slipway.chat.formatter import PRESETS, Formatter
from slipway.core.errors import Code, SlipwayError
from slipway.storage.formats import Manifest, Spec
from slipway.submission.generation import GenerationParams
from slipway.submission.model import Submission
from tests.support.cases import ROOT
from tests.support.commands_page import commands_page
from tests.support.settings_page import settings_page
from tests.support.state_diagram import states_page

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *(ROOT / "docs").glob("*.md")]


@pytest.mark.parametrize(
    ("name", "generate"), [("commands.md", commands_page), ("settings.md", settings_page), ("states.md", states_page)]
)
def test_a_generated_page_is_what_the_code_generates(name, generate):
    assert (ROOT / "docs" / name).read_text() == generate(), "run `make docs`"


def test_every_setting_that_is_named_anywhere_exists():
    fields = {*settings.Settings.model_fields, *settings.ClientSettings.model_fields}
    known = {f"SLIPWAY_{name.upper()}" for name in fields}
    known |= {"SLIPWAY_LISTEN_HOST", "SLIPWAY_SANDBOX_COMPONENT", "SLIPWAY_TEST_VLLM"}
    source = [path for folder in ("dags", "include", "plugins") for path in (ROOT / folder).rglob("*.py")]
    for path in [*PAGES, *(ROOT / "deploy").rglob("*.yaml"), *source]:
        assert set(re.findall(r"\bSLIPWAY_[A-Z0-9_]*[A-Z0-9]\b", path.read_text())) <= known, path


def test_every_failure_code_has_a_row_under_its_owner():
    rows = re.findall(r"^\| `(\w+)` \| (submitter|platform) \|", (ROOT / "docs/failures.md").read_text(), re.MULTILINE)
    assert rows == [(code, code.owner) for code in Code]


def test_the_submitters_pages_name_every_field_and_preset():
    text = "".join((ROOT / "docs" / page).read_text() for page in ("submissions.md", "prompts.md"))
    names = [*Submission.model_fields, *GenerationParams.model_fields, *Formatter.model_fields, *PRESETS]
    assert [name for name in names if f"`{name}`" not in text] == []


def test_every_link_leads_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)


def test_requirements_txt_is_the_airflow_roles_dependencies():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = {*project["dependencies"], *project["optional-dependencies"]["airflow"]}
    listed = {line for line in (ROOT / "requirements.txt").read_text().splitlines() if not line.startswith("#")}
    # An Airflow project brings its own Airflow.
    assert listed == {each for each in wanted if not each.startswith("apache-airflow>")}


def test_the_helm_values_are_valid_settings_for_this_version(monkeypatch):
    values = yaml.safe_load((ROOT / "deploy/helm/values.yaml").read_text())
    for variable in values["env"]:
        monkeypatch.setenv(variable["name"], variable["value"])
    assert settings.Settings.load().predictor_image.endswith(f":{__version__}")
    assert settings.Settings.load().cluster_local


def test_the_helm_values_leave_no_default_login_database_or_generated_key():
    values = yaml.safe_load((ROOT / "deploy/helm/values.yaml").read_text())
    assert (values["createUserJob"]["enabled"], values["postgresql"]["enabled"]) == (False, False)
    secrets = [values[name] for name in ("jwtSecretName", "apiSecretKeySecretName", "fernetKeySecretName")]
    for name in (*secrets, values["data"]["metadataSecretName"]):
        assert f"create secret generic {name}" in (ROOT / "docs/installing.md").read_text()


@pytest.mark.parametrize(
    ("model", "name"), [(Manifest, "manifest-1.json"), *((Spec, f"spec-{version}.json") for version in (1, 2, 3, 4))]
)
def test_each_stored_format_opens_whole_and_a_newer_one_says_to_upgrade(model, name):
    stored = json.loads((ROOT / "tests/stored" / name).read_bytes())
    assert model.read(json.dumps(stored).encode()).model_dump(mode="json") == stored
    with pytest.raises(SlipwayError, match="Upgrade"):
        model.read(json.dumps(stored | {"format_version": 99}).encode())
