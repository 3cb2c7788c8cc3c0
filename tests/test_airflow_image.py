"""Slipway installed as the Dockerfile does it, over Airflow's image as that was released."""

import os
import re
import shutil
import sys
from types import SimpleNamespace

import pytest

from slipway.client import Started
from slipway.core.dags import DEPLOY_DAG
from slipway_sandbox import airflow_setup
from tests.support.cases import ROOT
from tests.support.commands import checked, copy_project, program
from tests.support.stack import SETTINGS, running_stack

AIRFLOW_VERSION, DAY_AFTER_RELEASE = "3.3.2", "2026-09-18"

pytestmark = pytest.mark.timeout(1200)


@pytest.fixture(scope="module")
def image(servers, tmp_path_factory):
    """The Dockerfile's own command, run over Airflow and its providers as they were on the day of its release."""
    tmp_path = tmp_path_factory.mktemp("image")
    dockerfile, image = (ROOT / "Dockerfile").read_text(), tmp_path / "image"
    assert f"apache/airflow:{AIRFLOW_VERSION}-" in dockerfile
    env = os.environ | {"UV_SYSTEM_CERTS": "1", "PATH": f"{image}/bin:{os.environ['PATH']}", "VIRTUAL_ENV": str(image)}
    airflow = f"apache-airflow[amazon,celery,cncf-kubernetes,fab,postgres,redis]=={AIRFLOW_VERSION}"
    checked(program("uv"), "venv", f"--python={sys.executable}", image, env=env)
    as_of_release = ["--no-config", "--compile-bytecode", f"--exclude-newer={DAY_AFTER_RELEASE}"]
    checked(program("uv"), "pip", "install", *as_of_release, airflow, "pip", env=env)
    before = set(checked("pip", "list", "--format=freeze", env=env).split())

    [command] = re.findall(r"^RUN (.*)", dockerfile.replace("\\\n", ""), re.MULTILINE)
    assert "pip check" in command
    command = command.replace("/tmp/slipway", str(copy_project(tmp_path / "slipway")))
    checked("sh", "-c", command, env=env | {"AIRFLOW_VERSION": AIRFLOW_VERSION})
    after = set(checked("pip", "list", "--format=freeze", env=env).split())
    yield SimpleNamespace(python=str(image / "bin/python"), before=before, after=after)
    shutil.rmtree(image)


@pytest.mark.soak
def test_the_image_leaves_airflows_packages_alone_and_runs_a_submission(image, tiny, hub, tmp_path, monkeypatch):
    assert {"apache-airflow-providers-amazon==9.36.0", "apache-airflow-providers-fab==3.9.0"} <= image.before
    assert image.before < image.after
    monkeypatch.setattr(airflow_setup, "_AIRFLOW", [image.python, "-m", "airflow"])
    settings = SETTINGS | {"HF_ENDPOINT": hub.url, "SLIPWAY_DEFER_AFTER_S": "0"}  # So that every trigger runs.
    with running_stack(tmp_path, settings, production=True) as stack:
        report = stack.deploy(tiny)
        assert stack.answers(report.submission_id).candidates
        stack.tear_down()
        assert "Forbidden" not in stack.log(Started(dag_id=DEPLOY_DAG, run_id=report.run_id))
        assert (stack.objects(), stack.pods()) == ([], [])
        assert stack.sweep() == []
