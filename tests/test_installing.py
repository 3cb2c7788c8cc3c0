"""The three ways to install, each in an environment that has the dependencies and nothing of this checkout."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.cases import CASES, ROOT
from tests.support.commands import checked, copy_project, other_python
from tests.support.sites import LEAST

PROBE = """
import json
from airflow import plugins_manager
from airflow.dag_processing.dagbag import DagBag
from airflow.providers_manager import ProvidersManager

apps, _ = plugins_manager.get_fastapi_plugins()
import slipway
from slipway.web.pages.rendering import page
from slipway.bundled import DAGS, DEPLOY

page("problem", problem={"kind": "invalid", "message": "", "remedy": ""})
print(json.dumps({
    "from": slipway.__file__,
    "apps": [app["url_prefix"] for app in apps],
    "plugin_errors": plugins_manager.get_import_errors(),
    "dags": sorted(DagBag(DAGS).dags),
    "provider": "airflow-provider-slipway" in ProvidersManager().providers,
    "deploy": (DEPLOY / "chart/Chart.yaml").exists(),
}))
"""


@pytest.fixture
def python(tmp_path):
    return other_python(tmp_path / "env")


@pytest.fixture
def project(tmp_path):
    return copy_project(tmp_path / "project")


@pytest.mark.parametrize("way", ["drop-in", "wheel", "git"])
@pytest.mark.extended
def test_airflow_finds_the_plugin_and_the_dags(way, python, project, tmp_path):
    if way == "wheel":
        checked(python, "-m", "pip", "wheel", "--no-deps", project, cwd=tmp_path)
        checked(python, "-m", "pip", "install", "--no-deps", *tmp_path.glob("*.whl"))
    elif way == "git":
        identity = ("-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")
        for step in (["init"], ["add", "."], ["commit", "-m", "test"]):
            checked("git", *identity, *step, cwd=project)
        checked(python, "-m", "pip", "install", "--no-deps", f"git+{project.as_uri()}")
    home = project if way == "drop-in" else tmp_path / "airflow"
    found = json.loads(
        checked(python, "-c", PROBE, cwd=tmp_path, env=os.environ | {"AIRFLOW_HOME": str(home)}).splitlines()[-1]
    )
    assert Path(found.pop("from")).is_relative_to(project if way == "drop-in" else tmp_path / "env")
    assert found == {
        "apps": ["/slipway"],
        "plugin_errors": {},
        "dags": sorted(file.stem for file in (ROOT / "dags").glob("*.py")),
        "provider": way != "drop-in",
        "deploy": True,
    }


@pytest.mark.extended
def test_init_works_from_a_wheel_with_none_of_the_extras(python, project, tmp_path):
    checked(python, "-m", "pip", "wheel", "--no-deps", project, cwd=tmp_path)
    checked(python, "-m", "pip", "install", "--no-deps", *tmp_path.glob("*.whl"))
    shutil.rmtree(project)
    for extra in ("airflow", "boto3", "botocore", "kubernetes", "psycopg", "sqlalchemy", "torch"):
        next((tmp_path / "env").glob(f"lib/python*/site-packages/{extra}")).unlink()
    (tmp_path / "site.yaml").write_text(json.dumps(LEAST))
    assert "helm upgrade" in checked(python.with_name("slipway"), "init", "site.yaml", "site", cwd=tmp_path)
    ours, written = (
        {path.relative_to(chart): path.read_bytes() for path in chart.rglob("*.*")}
        for chart in (ROOT / "deploy/chart", tmp_path / "site/chart")
    )
    assert written == ours


def test_the_command_works_with_only_the_plugins_folder(python, project, hub, tiny_llama, tmp_path):
    command, options = (python, "-m", "slipway.cli"), {"cwd": project / "plugins"}
    assert "doctor" in checked(*command, "--help", **options)
    assert json.loads(checked(*command, "validate", CASES / "chatml.json", "--json", **options))["ok"]
    (file := tmp_path / "submission.yaml").write_text(f"model_repo: {hub.publish(tiny_llama).name}")
    checked(*command, "preflight", file, env=os.environ | {"HF_ENDPOINT": hub.url}, **options)
    done = subprocess.run([*command, "up"], capture_output=True, text=True, **options)
    assert (done.returncode, "`sandbox`" in done.stderr, "Traceback" in done.stderr) == (3, True, False)
