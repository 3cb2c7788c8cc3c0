"""Configures Airflow for the sandbox, from the Helm values that `slipway init` wrote for it."""

import json
import os
import sys
from importlib.metadata import version
from typing import cast

import httpx
import yaml
from redis import Redis

from slipway.bundled import DAGS
from slipway.installation.folder import AIRFLOW_VALUES
from slipway.settings import Settings
from slipway_sandbox.home import Home
from slipway_sandbox.node.launch import expand
from slipway_sandbox.processes import Component, restarting
from slipway_sandbox.servers import run
from slipway_sandbox.site import folder_of

_AIRFLOW = [sys.executable, "-m", "airflow"]
# A site file does not have these.
_PASSED_ON = ("HF_ENDPOINT", "SLIPWAY_WEBHOOK_SECRET")
COMMANDS = {
    "api-server": ["api-server"],
    "scheduler": ["scheduler", "--skip-serve-logs"],
    "triggerer": ["triggerer", "--skip-serve-logs"],
    "dag-processor": ["dag-processor"],
}
WORKER = "worker"
_WORKER_COMMAND = ["celery", "worker", "--skip-serve-logs"]
_WORKERS = 12
_USERS = ("admin", "viewer")
# Runs several of Airflow's commands in one process, since each start takes ten seconds.
_RUN_COMMANDS = """
import json, sys
from airflow.cli.cli_parser import get_parser
for command in json.load(sys.stdin):
    (arguments := get_parser().parse_args(command)).func(arguments)
"""


def airflow_environment(home: Home, settings: Settings, s3: dict[str, str]) -> dict[str, str]:
    values = yaml.safe_load((folder_of(home) / AIRFLOW_VALUES).read_bytes())
    if home.state.production:
        url = values["config"]["api"]["base_url"]
        options = {
            f"{name}.{key}": value for name, section in values["config"].items() for key, value in section.items()
        }
        options |= {"core.executor": values["executor"], "celery.broker_url": home.redis_url}
    else:
        url, options = home.url("airflow"), _plain_options(home)
    # Addresses and secrets, which the chart would fill in.
    options |= {
        "core.dags_folder": DAGS,
        "core.fernet_key": home.fernet_key,
        "core.execution_api_server_url": f"{url}/execution/",
        "core.hostname_callable": "socket.gethostname",
        "database.sql_alchemy_conn": home.database_url("airflow").replace("postgresql", "postgresql+psycopg", 1),
        "api.host": "127.0.0.1",
        "api.port": home.port("airflow"),
        "api.base_url": url,
        "api.secret_key": home.secret("api_key"),
        "api_auth.jwt_secret": home.secret("jwt_key"),
    }
    aws = {
        "endpoint_url": s3["AWS_ENDPOINT_URL"],
        "aws_session_token": s3["AWS_SESSION_TOKEN"],
        "region_name": "us-east-1",
    }
    connections = {
        settings.aws_conn_id: {
            "conn_type": "aws",
            "login": s3["AWS_ACCESS_KEY_ID"],
            "password": s3["AWS_SECRET_ACCESS_KEY"],
            "extra": aws,
        },
        settings.kubernetes_conn_id: {
            "conn_type": "kubernetes",
            "extra": {"kube_config_path": str(home.path / "airflow" / "kubeconfig")},
        },
    }
    if token := os.environ.get("HF_TOKEN"):
        connections[settings.hub_conn_id] = {"conn_type": "generic", "password": token}
    return {
        **{each["name"]: expand(each["value"], {}) for each in values["env"]},
        "AIRFLOW_HOME": str(home.path / "airflow"),
        f"AIRFLOW_CONN_{settings.ledger_conn_id.upper()}": home.database_url("slipway"),
        **{f"AIRFLOW_CONN_{name.upper()}": json.dumps(connection) for name, connection in connections.items()},
        **{f"AIRFLOW__{name.replace('.', '__').upper()}": str(value) for name, value in options.items()},
        **{name: value for name in _PASSED_ON if (value := os.environ.get(name))},
    }


def _plain_options(home: Home) -> dict[str, object]:
    passwords: dict[str, object] = {user: home.secret(f"airflow_{user}") for user in _USERS}
    return {
        "core.executor": "LocalExecutor",
        "core.parallelism": _WORKERS,
        # LocalExecutor takes any number of tasks, into a queue that has no priorities. Only a pool holds them back.
        "core.default_pool_task_slot_count": _WORKERS,
        "core.load_examples": False,
        "core.auth_manager": "airflow.api_fastapi.auth.managers.simple.simple_auth_manager.SimpleAuthManager",
        "core.simple_auth_manager_users": ",".join(f"{user}:{user}" for user in _USERS),
        "core.simple_auth_manager_passwords_file": home.write("airflow/passwords.json", passwords),
        "api.workers": 1,
        # Tasks then follow each other quickly. Any less, and an idle scheduler takes half a core.
        "scheduler.scheduler_idle_sleep_time": 0.25,
        "workers.min_heartbeat_interval": 2,  # A task's failure is often noticed only at its next heartbeat.
        "scheduler.task_instance_heartbeat_timeout": 60,
        "scheduler.orphaned_tasks_check_interval": 30,
        "dag_processor.min_file_process_interval": 3600,
        # Airflow would ignore a change made soon after the last one, until the next parse an hour later.
        "core.min_serialized_dag_update_interval": 0,
    }


def migrate_airflow(home: Home) -> None:
    """Makes or upgrades Airflow's tables. FAB has tables of its own, and keeps the users in them."""
    environment, installed = home.state.airflow_environment, version("apache-airflow-core")
    if home.state.production:
        installed += f" with FAB {version('apache-airflow-providers-fab')}"
    if home.state.airflow_version == installed:
        return
    run([*_AIRFLOW, "db", "migrate"], environment)
    if home.state.production:
        run([_AIRFLOW[0], "-c", _RUN_COMMANDS], environment, stdin=json.dumps(_user_commands(home)))
    home.state.airflow_version = installed
    home.save()


def _user_commands(home: Home) -> list[list[str]]:
    def create(user: str) -> list[str]:
        names = [f"--{field}={user}" for field in ("username", "firstname", "lastname")]
        login = [f"--email={user}@example.com", f"--password={home.secret(f'airflow_{user}')}"]
        return ["users", "create", f"--role={user.title()}", *names, *login]

    # Without this right, Airflow's navigation has no link to Slipway.
    return [*map(create, _USERS), ["roles", "add-perms", "Viewer", "--action=can_read", "--resource=Plugins"]]


def airflow_component(home: Home, name: str) -> Component:
    if name == WORKER:
        command = [*_AIRFLOW, *_WORKER_COMMAND]
        return Component(name, command, lambda: _worker_is_listening(home), home.state.airflow_environment)

    def is_ready() -> bool:
        with httpx.Client(base_url=home.airflow_url, trust_env=False) as http:
            health = http.get("/api/v2/monitor/health").json()
            if health["metadatabase" if name == "api-server" else name.replace("-", "_")]["status"] != "healthy":
                return False
            return name != "dag-processor" or _has_the_dags(home, http)

    return Component(name, restarting([*_AIRFLOW, *COMMANDS[name]]), is_ready, home.state.airflow_environment)


def _has_the_dags(home: Home, http: httpx.Client) -> bool:
    token = http.post("/auth/token", json={"username": "admin", "password": home.secret("airflow_admin")}).json()
    listed = http.get("/api/v2/dags", headers={"Authorization": f"Bearer {token['access_token']}"}).json()
    return {dag["dag_id"] for dag in listed["dags"]} >= {file.stem for file in DAGS.glob("*.py")}


def _worker_is_listening(home: Home) -> bool:
    with Redis.from_url(home.redis_url) as client:
        return any(each["cmd"] == "brpop" for each in cast(list[dict[str, str]], client.client_list()))
