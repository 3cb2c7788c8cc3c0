"""Configures Airflow for the sandbox. `slipway up --production` takes its settings from `deploy/helm/values.yaml`."""

import json
import os
import re
import sys
from dataclasses import dataclass
from importlib.metadata import version
from typing import Self, cast
from urllib.parse import urlsplit

import httpx
import yaml
from pydantic_settings import EnvSettingsSource
from redis import Redis

from slipway.bundled import DAGS, DEPLOY
from slipway.settings import Settings
from slipway_sandbox.cpu_settings import CPU_SETTINGS
from slipway_sandbox.home import Home
from slipway_sandbox.processes import Component, restarting
from slipway_sandbox.servers import run

# These name one site's registry, buckets, namespace and connections. The sandbox has its own.
_OF_THE_SITE = re.compile(r"AIRFLOW_CONN_\w+|SLIPWAY_(\w+_(IMAGE|BUCKET|CONN_ID)|NAMESPACE|INSTALLATION)")
_AIRFLOW = [sys.executable, "-m", "airflow"]
_SANDBOX_SETTINGS = CPU_SETTINGS | {
    "SLIPWAY_INSPECTOR_S3_SECRET": "slipway-inspector-s3",
    "SLIPWAY_QUANTIZER_S3_SECRET": "slipway-quantizer-s3",
    "SLIPWAY_PREDICTOR_S3_SECRET": "slipway-predictor-s3",
    "SLIPWAY_CACHE_CLAIM": "slipway-cache",
    "SLIPWAY_CACHE_GB": "10",
    "SLIPWAY_ENDPOINT_TYPE": "LoadBalancer",  # The node gives each a port on loopback.
    "SLIPWAY_ADMINS": '["admin"]',
    "SLIPWAY_POLL_S": "1",
    "SLIPWAY_DEFER_AFTER_S": "10",
    "SLIPWAY_RETRY_DELAY_S": "3",
}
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


@dataclass(frozen=True)
class HelmValues:
    options: dict[str, object]
    """Airflow's configuration, by `section.key`."""
    environment: dict[str, str]

    @classmethod
    def read(cls) -> Self:
        values = yaml.safe_load((DEPLOY / "helm/values.yaml").read_bytes())
        options = {
            f"{section}.{key}": value for section, keys in values["config"].items() for key, value in keys.items()
        }
        environment = {
            each["name"]: each["value"] for each in values["env"] if not _OF_THE_SITE.fullmatch(each["name"])
        }
        return cls({"core.executor": values["executor"]} | options, environment)

    @property
    def path_prefix(self) -> str:
        return urlsplit(str(self.options["api.base_url"])).path.rstrip("/")


def slipway_environment() -> dict[str, str]:
    """The sandbox's settings, under any that the user has set."""
    names = {f"SLIPWAY_{name.upper()}" for name in Settings.model_fields} | {"HF_ENDPOINT"}
    return _SANDBOX_SETTINGS | {name: value for name, value in os.environ.items() if name in names and value}


def sandbox_settings() -> Settings:
    """As its Airflow will read them."""
    source = EnvSettingsSource(Settings)
    source.env_vars = {name.lower(): value for name, value in slipway_environment().items()}
    return Settings(**source())


def airflow_environment(home: Home, settings: Settings, s3: dict[str, str]) -> dict[str, str]:
    url, variables = home.url("airflow"), {}
    if home.state.production:
        values = HelmValues.read()
        url, variables = url + values.path_prefix, values.environment
        options = values.options | {"celery.broker_url": home.redis_url}
    else:
        options = _plain_options(home)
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
        "AIRFLOW_HOME": str(home.path / "airflow"),
        f"AIRFLOW_CONN_{settings.ledger_conn_id.upper()}": home.database_url("slipway"),
        **{f"AIRFLOW_CONN_{name.upper()}": json.dumps(connection) for name, connection in connections.items()},
        **{f"AIRFLOW__{name.replace('.', '__').upper()}": str(value) for name, value in options.items()},
        **variables,
        **slipway_environment(),
        "SLIPWAY_GATEWAY_URL": home.url("gateway"),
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
