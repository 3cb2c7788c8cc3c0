"""The node's loop: place pods that fit, run those that are placed, and finish deletions."""

import logging
import os
import shutil
import signal
import ssl
import sys
import threading
from contextlib import suppress
from pathlib import Path

import psutil

from slipway.cluster.api import ClusterError, Object, Resource
from slipway_sandbox.certificates import mutual_tls
from slipway_sandbox.home import Home
from slipway_sandbox.mirror import Mirror, admin_cluster, with_conditions
from slipway_sandbox.node.logs import serve_logs
from slipway_sandbox.node.placement import why_unschedulable
from slipway_sandbox.node.pod import PodRunner
from slipway_sandbox.node.router import Router
from slipway_sandbox.node.warm_start import start_fork_server

log = logging.getLogger(__name__)

NODE = "sandbox"
# Services are mostly idle, so the node overcommits its CPUs. It does not overcommit memory.
_CPU_OVERCOMMIT = 32


class Node:
    def __init__(self, home: Home) -> None:
        self._cluster, self._folder = admin_cluster(home), home.path / "pods"
        self._changed = threading.Event()
        self._runners: dict[str, PodRunner] = {}
        self._reported: dict[str, Object] = {}
        shutil.rmtree(self._folder, ignore_errors=True)
        self._register(home)
        self._pods = Mirror(self._cluster, self._cluster.path(Resource.POD), self._changed)
        self._nodes = Mirror(self._cluster, "/api/v1/nodes", self._changed)
        Router(self._cluster, self._pods)
        serve_logs(home.port("node"), mutual_tls(home, ssl.Purpose.CLIENT_AUTH), self._runner_named)

    def run(self) -> None:
        while True:
            changed = self._changed.wait(0.2)
            self._changed.clear()
            if (pods := self._pods.objects) is None or not self._nodes.objects:
                continue
            for uid, pod in sorted(pods.items(), key=lambda item: _scheduling_order(item[1])):
                try:
                    if pod["spec"].get("nodeName") == NODE:
                        self._sync(uid, pod)
                    elif changed and not pod["spec"].get("nodeName") and uid not in self._runners:
                        self._place(uid, pod, pods)
                except ClusterError as error:
                    log.info("%s", error.message)
                    self._changed.wait(0.2)
            for uid in (self._runners.keys() | self._reported.keys()) - pods.keys():
                self._forget(uid)

    def _register(self, home: Home) -> None:
        with suppress(ClusterError):
            self._cluster.call("POST", "/api/v1/nodes", {"metadata": {"name": NODE}})
        room = {
            "cpu": str((os.cpu_count() or 1) * _CPU_OVERCOMMIT),
            "memory": str(psutil.virtual_memory().total),
            "ephemeral-storage": str(shutil.disk_usage(home.path).total),
            "pods": "110",
        }
        status = {
            "capacity": room,
            "allocatable": room,
            "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": home.port("node")}},
            "conditions": with_conditions({"Ready": {"status": "True"}}, {}),
        }
        self._cluster.call("PATCH", f"/api/v1/nodes/{NODE}/status", {"status": status})

    def _place(self, uid: str, pod: Object, pods: dict[str, Object]) -> None:
        node = next(iter((self._nodes.objects or {}).values()))
        placed = [pods[key] for key in self._runners if key in pods and not _is_over(pods[key])]
        if why := why_unschedulable(pod, node, placed):
            waiting = {"status": "False", "reason": "Unschedulable", "message": f"0/1 nodes are available: {why}."}
            conditions = with_conditions({"PodScheduled": waiting}, self._reported.get(uid, {}))
            self._report(uid, pod, {"phase": "Pending", "conditions": conditions})
        else:
            binding = {
                "metadata": {"name": pod["metadata"]["name"], "uid": uid},
                "target": {"kind": "Node", "name": NODE},
            }
            self._cluster.call("POST", self._cluster.path(Resource.POD, pod["metadata"]["name"], "binding"), binding)
            self._runners[uid] = PodRunner(self._cluster, pod, self._folder / uid)

    def _sync(self, uid: str, pod: Object) -> None:
        if uid not in self._runners and not _is_over(pod):
            self._runners[uid] = PodRunner(self._cluster, pod, self._folder / uid)
        runner, deleted = self._runners.get(uid), "deletionTimestamp" in pod["metadata"]
        if runner and deleted:
            runner.stop(pod["metadata"].get("deletionGracePeriodSeconds", 0))
        if runner:
            self._report(uid, pod, runner.tick())
        if deleted and not (runner and runner.is_running):
            self._cluster.delete(Resource.POD, pod, gracePeriodSeconds=0)

    def _report(self, uid: str, pod: Object, status: Object) -> None:
        if self._reported.get(uid) != status:
            update = {"metadata": {"uid": uid}, "status": status}
            self._cluster.call("PATCH", self._cluster.path(Resource.POD, pod["metadata"]["name"], "status"), update)
            self._reported[uid] = status

    def _forget(self, uid: str) -> None:
        if (runner := self._runners.get(uid)) and runner.is_running:
            runner.stop(0)
            runner.tick()
            return
        self._runners.pop(uid, None)
        self._reported.pop(uid, None)
        shutil.rmtree(self._folder / uid, ignore_errors=True)

    def _runner_named(self, name: str) -> PodRunner | None:
        return next((runner for runner in reversed(list(self._runners.values())) if runner.name == name), None)


def _scheduling_order(pod: Object) -> tuple[bool, int, str]:
    """Placed pods first, so that what they use is counted. Then by priority and age."""
    return "nodeName" not in pod["spec"], -pod["spec"].get("priority", 0), pod["metadata"]["creationTimestamp"]


def _is_over(pod: Object) -> bool:
    return pod["status"].get("phase") in ("Succeeded", "Failed")


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    logging.getLogger("httpx").setLevel(logging.WARNING)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # Exiting this way removes the fork server's socket.
    start_fork_server(Path(sys.argv[1]) / "pods")
    Node(Home(sys.argv[1])).run()
