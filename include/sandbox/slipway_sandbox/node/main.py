"""The node's loop: run the pods that the scheduler has put on it, and finish deletions."""

import copy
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

from slipway.cluster.api import Cluster, ClusterError, Object, Resource
from slipway.cluster.labels import PORT_ANNOTATION, is_going
from slipway.cluster.mirror import Mirror
from slipway.cluster.state.pods import is_finished
from slipway_sandbox.certificates import mutual_tls
from slipway_sandbox.home import Home
from slipway_sandbox.node.logs import serve_logs
from slipway_sandbox.node.pod import PodRunner
from slipway_sandbox.node.router import Router
from slipway_sandbox.node.warm_start import start_fork_server
from slipway_sandbox.stand_ins import admin_cluster, timestamp, with_conditions

log = logging.getLogger(__name__)

NODE = "sandbox"
# Services are mostly idle, so the node overcommits its CPUs. It does not overcommit memory.
_CPU_OVERCOMMIT = 32


class Node:
    def __init__(self, home: Home) -> None:
        self._cluster, self._folder = admin_cluster(home), home.path / "pods"
        self._home, self._changed = home, threading.Event()
        self._runners: dict[str, PodRunner] = {}
        self._reported: dict[str, Object] = {}
        shutil.rmtree(self._folder, ignore_errors=True)
        (home.path / "cache").mkdir(exist_ok=True)
        self._register(home)
        self._pods = Mirror(self._cluster, "/api/v1/pods", lambda _: self._changed.set())
        self._router = Router(self._cluster, self._pods, self._runners)
        serve_logs(home.port("node"), mutual_tls(home, ssl.Purpose.CLIENT_AUTH), self._runner_named)

    def run(self) -> None:
        while True:
            self._changed.wait(0.2)
            self._changed.clear()
            if (pods := self._pods.objects) is None:
                continue
            for uid, pod in pods.items():
                try:
                    if pod["spec"].get("nodeName") == NODE:
                        self._sync(uid, pod)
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
        # A new node is tainted as not ready, and the controller that would lift that does not run here.
        changes = {"metadata": {"labels": {"slipway/cache": "true"}}, "spec": {"taints": None}}
        self._cluster.call("PATCH", f"/api/v1/nodes/{NODE}", changes)

    def _sync(self, uid: str, pod: Object) -> None:
        if uid not in self._runners and not is_finished(pod):
            port = self._router.unused_port() if pod["spec"]["containers"][0].get("ports") else None
            self._runners[uid] = PodRunner(self._home, self._cluster_of(pod), pod, self._folder / uid, port)
        runner, deleted = self._runners.get(uid), is_going(pod)
        if runner and deleted:
            is_news = runner.is_running and not runner.is_stopping
            runner.stop(pod["metadata"].get("deletionGracePeriodSeconds", 0))
            if is_news:
                self._announce_stop(pod)
        if runner:
            self._report(uid, pod, runner)
        if deleted and not (runner and runner.is_running):
            self._cluster_of(pod).delete(Resource.POD, pod, gracePeriodSeconds=0)

    def _cluster_of(self, pod: Object) -> Cluster:
        """The chart's migration runs in Airflow's namespace."""
        cluster = copy.copy(self._cluster)
        cluster.namespace = pod["metadata"]["namespace"]
        return cluster

    def _announce_stop(self, pod: Object) -> None:
        about = {"kind": "Pod"} | {key: pod["metadata"][key] for key in ("name", "namespace", "uid")}
        event = {"involvedObject": about, "type": "Normal", "reason": "Killing", "lastTimestamp": timestamp()}
        self._cluster_of(pod).create(Resource.EVENT, {"metadata": {"generateName": f"{about['name']}."}, **event})

    def _report(self, uid: str, pod: Object, runner: PodRunner) -> None:
        if self._reported.get(uid) != (status := runner.tick()):
            annotations = {PORT_ANNOTATION: str(runner.port)} if runner.port else {}
            update = {"metadata": {"uid": uid, "annotations": annotations}, "status": status}
            path = self._cluster_of(pod).path(Resource.POD, pod["metadata"]["name"], "status")
            self._cluster.call("PATCH", path, update)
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


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    logging.getLogger("httpx").setLevel(logging.WARNING)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # Exiting this way removes the fork server's socket.
    start_fork_server(Path(sys.argv[1]) / "pods")
    Node(Home(sys.argv[1])).run()
