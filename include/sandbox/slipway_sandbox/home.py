"""The sandbox's folder, and the ports and credentials that are kept in it."""

import base64
import json
import random
import secrets
import socket
from collections.abc import Collection
from functools import cached_property
from pathlib import Path

from pydantic import BaseModel, Field

from slipway.core.errors import Code, SlipwayError
from slipway.settings import ClientSettings

# Below the range that outgoing connections draw from, so a port that is free stays free across restarts.
_PORTS = range(20_000, 32_000)


class SandboxError(SlipwayError):
    def __init__(self, message: str, remedy: str) -> None:
        super().__init__(Code.CLUSTER_NOT_READY, message, remedy)


class State(BaseModel):
    format_version: int = 2
    ports: dict[str, int] = Field(default_factory=dict)
    secrets: dict[str, str] = Field(default_factory=dict)
    processes: dict[str, tuple[int, float]] = Field(default_factory=dict)
    """Each component's id, and its start time, which tells it from a later process with that id."""
    airflow_environment: dict[str, str] = Field(default_factory=dict)
    airflow_version: str = ""
    """What Airflow's database was last migrated for."""
    production: bool = False
    """Airflow is set up from the Helm values."""


def is_free(port: int) -> bool:
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        return False
    return True


def free_port(taken: Collection[int] = ()) -> int:
    return next(port for port in random.SystemRandom().sample(_PORTS, 200) if port not in taken and is_free(port))


class Home:
    def __init__(self, path: Path | str | None = None) -> None:
        self.path = Path(path or ClientSettings.load().home).expanduser().resolve()
        self.kubeconfig = self.path / "kubeconfig"

    @cached_property
    def state(self) -> State:
        file = self.path / "state.json"
        return State.model_validate_json(file.read_bytes()) if file.exists() else State()

    def save(self) -> None:
        self.write("state.json", self.state.model_dump_json(indent=1))

    def write(self, name: str, content: str | dict[str, object]) -> Path:
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f"{path.name}.new")
        draft.touch(0o600)
        draft.write_text(content if isinstance(content, str) else json.dumps(content, indent=1))
        return draft.replace(path)

    def secret(self, name: str) -> str:
        return self.state.secrets.setdefault(name, secrets.token_hex(32 if name.endswith("key") else 12))

    def port(self, name: str) -> int:
        if name not in self.state.ports:
            self.state.ports[name] = free_port(self.state.ports.values())
        return self.state.ports[name]

    def url(self, name: str, scheme: str = "http") -> str:
        return f"{scheme}://127.0.0.1:{self.port(name)}"

    @property
    def airflow_url(self) -> str:
        """With its path prefix, if it has one."""
        return self.state.airflow_environment.get("AIRFLOW__API__BASE_URL") or self.url("airflow")

    @property
    def redis_url(self) -> str:
        return f"redis://:{self.secret('redis')}@127.0.0.1:{self.port('redis')}/0"

    def database_url(self, database: str) -> str:
        return f"postgresql://slipway:{self.secret('postgres')}@127.0.0.1:{self.port('postgres')}/{database}"

    @property
    def fernet_key(self) -> str:
        return base64.urlsafe_b64encode(bytes.fromhex(self.secret("fernet_key"))).decode()

    def exports(self) -> dict[str, str]:
        """What `slipway env` prints."""
        return {
            "KUBECONFIG": str(self.kubeconfig),
            "AWS_ENDPOINT_URL": self.url("minio"),
            "AWS_ACCESS_KEY_ID": self.secret("minio_user"),
            "AWS_SECRET_ACCESS_KEY": self.secret("minio"),
            "SLIPWAY_NAMESPACE": self.state.airflow_environment.get("SLIPWAY_NAMESPACE", "slipway"),
            "SLIPWAY_GATEWAY_URL": self.url("gateway"),
            "SLIPWAY_AIRFLOW_URL": self.airflow_url,
            "SLIPWAY_AIRFLOW_USERNAME": "admin",
            "SLIPWAY_AIRFLOW_PASSWORD": self.secret("airflow_admin"),
        }
