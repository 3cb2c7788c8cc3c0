"""What the stand-ins share: an administrator's client, and a local copy of what is in the cluster."""

import json
import logging
import threading
from datetime import UTC, datetime

from kubernetes.config import new_client_from_config

from slipway.cluster.api import Cluster, Object
from slipway_sandbox.home import Home

log = logging.getLogger(__name__)

LOCAL_PORT = "sandbox/port"
"""The annotation that says where on this machine a Service or a pod listens. It stands in for an address."""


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


class Mirror:
    """Lists a collection and then follows its changes, in a thread. `objects` is by UID, and None until listed."""

    def __init__(self, cluster: Cluster, path: str, changed: threading.Event) -> None:
        self.objects: dict[str, Object] | None = None
        self._cluster, self._path, self._changed = cluster, path, changed
        self._closed = threading.Event()
        threading.Thread(target=self._follow, daemon=True).start()

    def close(self) -> None:
        """The thread ends with its current watch."""
        self._closed.set()

    def _follow(self) -> None:
        while not self._closed.is_set():
            try:
                listed = self._cluster.call("GET", self._path)
                self.objects = objects = {item["metadata"]["uid"]: item for item in listed["items"]}
                self._changed.set()
                for event in self._cluster.watch(self._path, listed["metadata"]["resourceVersion"]):
                    if event["type"] == "ERROR":
                        break
                    uid = event["object"]["metadata"]["uid"]
                    # A new dictionary each time, so that a reader's stays as it was.
                    objects = {key: value for key, value in objects.items() if key != uid}
                    self.objects = objects = objects | ({} if event["type"] == "DELETED" else {uid: event["object"]})
                    self._changed.set()
            except Exception as error:  # The API server is unreachable, or the kind is not installed.
                if not self._closed.wait(1):
                    log.info("Watching %s: %s", self._path, error)
