"""What the stand-ins share: an administrator's client, and how they write a status."""

import json
from datetime import UTC, datetime

from kubernetes.config import new_client_from_config

from slipway.cluster.api import Cluster, Object
from slipway_sandbox.home import Home

LOCAL_PORT = "sandbox/port"
"""The annotation that says where on this machine a Service listens. It stands in for an address."""


def admin_cluster(home: Home) -> Cluster:
    namespace = json.loads(home.kubeconfig.read_bytes())["contexts"][0]["context"]["namespace"]
    return Cluster(new_client_from_config(str(home.kubeconfig), persist_config=False), namespace)


def timestamp() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def with_conditions(wanted: dict[str, Object], before: Object) -> list[Object]:
    """A condition keeps its transition time for as long as its status stays."""
    since = {(old["type"], old["status"]): old.get("lastTransitionTime") for old in before.get("conditions", [])}
    return [
        {"type": kind, **condition, "lastTransitionTime": since.get((kind, condition["status"])) or timestamp()}
        for kind, condition in wanted.items()
    ]
