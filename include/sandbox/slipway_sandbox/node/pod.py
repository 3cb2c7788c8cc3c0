"""A pod's life on the node, and the status that a kubelet would report for it."""

import signal
import time
from contextlib import suppress
from pathlib import Path

from kubernetes.utils.quantity import parse_quantity

from slipway.cluster.api import Cluster, Object
from slipway_sandbox.home import Home
from slipway_sandbox.node.container import Container, Probes
from slipway_sandbox.node.launch import WaitingError, prepare, service_account, unsupported_fields
from slipway_sandbox.stand_ins import timestamp, with_conditions

_FIRST_BACKOFF_S = 10
_DISK_CHECK_S = 2


class PodRunner:
    def __init__(self, home: Home, cluster: Cluster, pod: Object, folder: Path, port: int | None) -> None:
        """All pods share this machine's loopback, so one that listens has a `port` of its own, in PORT."""
        self.name, self.port = pod["metadata"]["name"], port
        self.current: Container | None = None
        self.previous: Container | None = None
        self._home, self._cluster, self._folder = home, cluster, folder
        self._spec, self._container = pod["spec"], pod["spec"]["containers"][0]
        self._memory_limit = int(parse_quantity(self._container["resources"].get("limits", {}).get("memory", 0)))
        self._status: Object = {"startTime": timestamp(), "conditions": pod["status"].get("conditions", [])}
        self._placed_at = self._start_at = self._disk_check_at = time.monotonic()
        self._kill_at: float | None = None
        self._waiting = {"reason": "ContainerCreating"}
        self._restarts = 0
        self._probes: Probes | None = None
        self._restarts_itself = self._spec["restartPolicy"] == "Always"
        self._failure: Object = {}
        if fields := unsupported_fields(pod):
            self._failure = {"reason": "Unsupported", "message": f"The sandbox cannot honour {', '.join(fields)}."}
        elif pod["status"].get("phase") == "Running" and not self._restarts_itself:
            self._failure = {"reason": "Terminated", "message": "Pod was terminated in response to node shutdown."}

    @property
    def is_running(self) -> bool:
        return self.current is not None and self.current.ended is None

    @property
    def is_stopping(self) -> bool:
        return self._kill_at is not None

    def stop(self, grace_s: float) -> None:
        if self._kill_at is None and self.current:
            self.current.signal(signal.SIGTERM)
        self._kill_at = min(self._kill_at or float("inf"), time.monotonic() + grace_s)

    def tick(self) -> Object:
        """Starts, restarts, evicts or kills the container as needed, and returns the pod's status."""
        now = time.monotonic()
        if self.is_running and now > self._placed_at + self._spec.get("activeDeadlineSeconds", float("inf")):
            self._failure = {"reason": "DeadlineExceeded", "message": "Pod was active longer than its deadline."}
            self.stop(self._spec["terminationGracePeriodSeconds"])
        if self._kill_at is not None:
            if self.current and now >= self._kill_at:
                self.current.signal(signal.SIGKILL)
        elif self.current is None:
            if now >= self._start_at and not self._failure:
                self._start()
        elif self.is_running:
            self.current.enforce(self._memory_limit)
            self._evict_if_disk_is_full(now)
        elif self._restarts_itself:
            self.previous, self.current = self.current, None
            self._start_at = now + min(_FIRST_BACKOFF_S * 2**self._restarts, 300)
            self._waiting, self._restarts = {"reason": "CrashLoopBackOff"}, self._restarts + 1
        self._status = self._describe()
        return self._status

    def _start(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        try:
            command, environment = prepare(self._cluster, self._container, self._folder, self._home.path / "cache")
            environment |= service_account(self._home, self._cluster, self._spec, self._folder)
            environment |= {"HOSTNAME": self.name} | ({"PORT": str(self.port)} if self.port else {})
            self.current = Container(command, environment, self._folder)
            self._probes = Probes(self._container, self.current, self.port)
        except (WaitingError, OSError) as error:
            reason, message = error.args if isinstance(error, WaitingError) else ("CreateContainerError", str(error))
            self._waiting = {"reason": reason, "message": message}
            self._start_at = time.monotonic() + _FIRST_BACKOFF_S

    def _evict_if_disk_is_full(self, now: float) -> None:
        if now < self._disk_check_at:
            return
        self._disk_check_at = now + _DISK_CHECK_S
        for volume in self._spec.get("volumes", []):
            folder = volume.get("emptyDir", {})
            limit = None if "medium" in folder else folder.get("sizeLimit")
            if limit and _bytes_in(self._folder) > parse_quantity(limit):
                message = f'Usage of EmptyDir volume "{volume["name"]}" exceeds the limit "{limit}".'
                self._failure = {"reason": "Evicted", "message": message}
                self.stop(0)

    def _terminated(self, container: Container | None) -> Object | None:
        if not (container and container.ended):
            return None
        quotes = container.ended["exitCode"] and self._container["terminationMessagePolicy"] == "FallbackToLogsOnError"
        return {"terminated": container.ended | ({"message": container.termination_message()} if quotes else {})}

    def _describe(self) -> Object:
        ended = self._terminated(self.current)
        state = ended or (
            {"running": {"startedAt": self.current.started_at}} if self.current else {"waiting": self._waiting}
        )
        if self._failure and "running" not in state:
            phase = "Failed"
        elif ended and not self._restarts_itself:
            phase = "Failed" if ended["terminated"]["exitCode"] else "Succeeded"
        else:
            phase = "Running" if self.current or self.previous else "Pending"
        ready = self.is_running and not (ended or self._failure) and bool(self._probes and self._probes.is_ready)
        container = {key: self._container[key] for key in ("name", "image")} | {
            "imageID": "",
            "ready": ready,
            "restartCount": self._restarts,
            "state": state,
            "lastState": self._terminated(self.previous) or {},
        }
        conditions = {"PodScheduled": True, "Initialized": True, "ContainersReady": ready, "Ready": ready}
        return self._failure | {
            "phase": phase,
            "startTime": self._status["startTime"],
            "podIP": "127.0.0.1",
            "conditions": with_conditions(
                {kind: {"status": str(is_so)} for kind, is_so in conditions.items()}, self._status
            ),
            "containerStatuses": [container],
        }


def _bytes_in(folder: Path) -> int:
    with suppress(FileNotFoundError):  # It is being written to, and the next check will tell.
        return sum(path.lstat().st_size for path in folder.rglob("*"))
    return 0
