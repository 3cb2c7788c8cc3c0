"""The docs and the packaging, held to the code."""

import json
import re
import shlex
import tomllib
from pathlib import Path

import pytest

from slipway import settings
from slipway.chat.formatter import PRESETS, Formatter
from slipway.core.errors import Code, SlipwayError
from slipway.installation.folder import remaining_steps
from slipway.installation.site import read_site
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


def test_the_first_install_is_one_file_and_the_eight_commands_that_init_prints():
    first = (ROOT / "docs/installing.md").read_text().partition("\n## ")[0]
    [file], [commands] = (re.findall(rf"```{kind}\n(.*?)```", first, re.DOTALL) for kind in ("yaml", "sh"))
    steps = remaining_steps(read_site(file.encode()), Path("site.yaml"), Path("site"))
    written = [shlex.split(line, comments=True) for line in commands.replace("\\\n", "").splitlines()]
    assert written == [["slipway", "init", "site.yaml", "site"], *(shlex.split(step.command) for step in steps)]
    assert len(written) <= 8


@pytest.mark.parametrize(
    ("model", "name"), [(Manifest, "manifest-1.json"), *((Spec, f"spec-{version}.json") for version in (1, 2, 3, 4))]
)
def test_each_stored_format_opens_whole_and_a_newer_one_says_to_upgrade(model, name):
    stored = json.loads((ROOT / "tests/stored" / name).read_bytes())
    assert model.read(json.dumps(stored).encode()).model_dump(mode="json") == stored
    with pytest.raises(SlipwayError, match="Upgrade"):
        model.read(json.dumps(stored | {"format_version": 99}).encode())
