"""The three ways to install, each in an environment that has the dependencies and nothing of this checkout."""

import json
import os
import shutil
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support.cases import ROOT

PROBE = """
import json
from airflow import plugins_manager
from airflow.dag_processing.dagbag import DagBag
from airflow.providers_manager import ProvidersManager

apps, _ = plugins_manager.get_fastapi_plugins()
import slipway.web.pages
from slipway.bundled import DAGS, DEPLOY

slipway.web.pages.page("problem", problem={"message": "", "remedy": ""})
print(json.dumps({
    "from": slipway.__file__,
    "apps": [app["url_prefix"] for app in apps],
    "plugin_errors": plugins_manager.get_import_errors(),
    "dags": sorted(DagBag(DAGS).dags),
    "provider": "airflow-provider-slipway" in ProvidersManager().providers,
    "deploy": (DEPLOY / "kubernetes/rbac.yaml").exists(),
}))
"""


@pytest.fixture
def python(tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    [site] = (tmp_path / "env").glob("lib/python*/site-packages")
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if "slipway" not in package.name:
            (site / package.name).symlink_to(package)
    return tmp_path / "env/bin/python"


@pytest.fixture
def project(tmp_path):
    (copy := tmp_path / "project").mkdir()
    for name in ("dags", "deploy", "include", "plugins"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("README.md", "pyproject.toml"):
        shutil.copy(ROOT / name, copy)
    return copy


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("way", ["drop-in", "wheel", "git"])
def test_airflow_finds_the_plugin_and_the_dags(way, python, project, tmp_path):
    if way == "wheel":
        run(python, "-m", "pip", "wheel", "--no-deps", project, cwd=tmp_path)
        run(python, "-m", "pip", "install", "--no-deps", *tmp_path.glob("*.whl"))
    elif way == "git":
        identity = ("-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")
        for step in (["init"], ["add", "."], ["commit", "-m", "test"]):
            run("git", *identity, *step, cwd=project)
        run(python, "-m", "pip", "install", "--no-deps", f"git+{project.as_uri()}")
    home = project if way == "drop-in" else tmp_path / "airflow"
    found = json.loads(
        run(python, "-c", PROBE, cwd=tmp_path, env=os.environ | {"AIRFLOW_HOME": str(home)}).splitlines()[-1]
    )
    assert Path(found.pop("from")).is_relative_to(project if way == "drop-in" else tmp_path / "env")
    assert found == {
        "apps": ["/slipway"],
        "plugin_errors": {},
        "dags": ["deploy_submission", "sweep_submissions", "teardown_submission"],
        "provider": way != "drop-in",
        "deploy": True,
    }
