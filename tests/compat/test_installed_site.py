"""A site that upgrades: Airflow's image as it was released, and Slipway's released DAG files and client."""

import json
import os
import re
import shutil
import sys
from types import SimpleNamespace

import pytest

from slipway.client import Started
from slipway.core.dag_ids import DEPLOY_DAG
from slipway_sandbox import airflow_setup
from tests.support.cases import ROOT
from tests.support.commands import checked, copy_project, program
from tests.support.serving import eventually
from tests.support.stack import QUICK, SETTINGS, running_stack

AIRFLOW_VERSION, DAY_AFTER_RELEASE = "3.3.2", "2026-09-18"
RELEASED_CLIENT = """
import json, sys
from slipway.client import Action, Client, Conversation, Turn

with Client(*sys.argv[1:4]) as client:
    deployed = client.wait(client.submit(json.loads(sys.argv[4])), timeout_s=480).report
    assert deployed.status == "deployed", deployed.failure
    name = deployed.submission_id
    assert client.chat(name, Conversation(chat_history=[Turn(sender="User", message="Hello")])).candidates
    assert client.submissions().submissions[0].submission_id == name
    assert client.wait(client.act(name, Action.TEARDOWN), timeout_s=480).report.status == "torndown"
    print(deployed.run_id)
"""

pytestmark = pytest.mark.timeout(1200)


def deploy_and_tear_down(release, stack, repo):
    conf = json.dumps({"model_repo": repo.name} | QUICK)
    run_id = release.python(RELEASED_CLIENT, stack.url, "admin", stack.home.secret("airflow_admin"), conf).strip()
    return Started(dag_id=DEPLOY_DAG, run_id=run_id)


def install_dag_files(stack, source):
    for file in source.glob("*.py"):
        shutil.copy(file, stack.home.state.airflow_environment["AIRFLOW__CORE__DAGS_FOLDER"])
        stack.airflow("PUT", f"parseDagFile/{stack.airflow('GET', f'dags/{file.stem}')['file_token']}")
    for file in source.glob("*.py"):
        eventually(lambda file=file: stack.airflow("GET", f"dagSources/{file.stem}")["content"] == file.read_text())


def test_the_released_dag_files_and_client_deploy_and_tear_down(stack, release, tiny, tidy):
    install_dag_files(stack, release.folder / "dags")
    try:
        assert "inspect" not in {task["task_id"] for task in stack.airflow("GET", f"dags/{DEPLOY_DAG}/tasks")["tasks"]}
        tasks = stack.tasks(deploy_and_tear_down(release, stack, tiny))
    finally:
        install_dag_files(stack, ROOT / "dags")
    assert tasks["publish"]["state"] == "success"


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
def test_the_image_leaves_airflows_packages_alone_and_runs_the_released_dag_files(
    image, release, tiny, hub, tmp_path, monkeypatch
):
    assert {"apache-airflow-providers-amazon==9.36.0", "apache-airflow-providers-fab==3.9.0"} <= image.before
    assert image.before < image.after
    monkeypatch.setattr(airflow_setup, "_AIRFLOW", [image.python, "-m", "airflow"])
    monkeypatch.setattr(airflow_setup, "DAGS", release.folder / "dags")
    settings = SETTINGS | {"HF_ENDPOINT": hub.url, "SLIPWAY_DEFER_AFTER_S": "0"}  # So that every trigger runs.
    with running_stack(tmp_path, settings, production=True) as stack:
        log = stack.log(deploy_and_tear_down(release, stack, tiny))
        assert (str(release.folder / "dags") in log, "Forbidden" in log) == (True, False)
        assert (stack.objects(), stack.pods()) == ([], [])
        assert stack.sweep() == []
