"""A local copy of what is in the cluster."""

import logging
import threading
from collections.abc import Callable, Iterable

from slipway.cluster.api import Cluster, Object

log = logging.getLogger(__name__)


class Mirror:
    """Lists a collection and then follows its changes, in a thread. `objects` is by UID, and None until listed."""

    def __init__(
        self, cluster: Cluster, path: str, on_change: Callable[[Iterable[Object]], object], labels: str = ""
    ) -> None:
        self.objects: dict[str, Object] | None = None
        self._cluster, self._path, self._on_change, self._labels = cluster, path, on_change, labels
        self._closed = threading.Event()
        threading.Thread(target=self._follow, daemon=True).start()

    def close(self) -> None:
        """The thread ends with its current watch."""
        self._closed.set()

    def _follow(self) -> None:
        while not self._closed.is_set():
            try:
                listed = self._cluster.call("GET", self._path, labelSelector=self._labels)
                self.objects = objects = {item["metadata"]["uid"]: item for item in listed["items"]}
                self._on_change(objects.values())
                for event in self._cluster.watch(self._path, listed["metadata"]["resourceVersion"], self._labels):
                    if event["type"] == "ERROR":
                        break
                    uid = event["object"]["metadata"]["uid"]
                    # A new dictionary each time, so that a reader's stays as it was.
                    objects = {key: value for key, value in objects.items() if key != uid}
                    self.objects = objects = objects | ({} if event["type"] == "DELETED" else {uid: event["object"]})
                    self._on_change(objects.values())
            except Exception as error:  # The API server is unreachable, or the kind is not installed.
                if not self._closed.wait(1):
                    log.info("Watching %s: %s", self._path, error)
