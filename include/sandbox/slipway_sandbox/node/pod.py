"""A pod's life on the node, and the status that a kubelet would report for it."""

import signal
import time
from contextlib import suppress
from pathlib import Path

import httpx

from slipway.cluster.api import Cluster, Object
from slipway_sandbox.mirror import timestamp, with_conditions
from slipway_sandbox.node.container import Container
from slipway_sandbox.node.launch import WaitingError, prepare
from slipway_sandbox.node.placement import requested, unsupported_fields

_FIRST_BACKOFF_S = 10
_HTTP = httpx.Client(trust_env=False, timeout=1)


class PodRunner:
    def __init__(self, cluster: Cluster, pod: Object, folder: Path) -> None:
        self.name = pod["metadata"]["name"]
        self.current: Container | None = None
        self.previous: Container | None = None
        self._cluster, self._folder = cluster, folder
        self._spec, self._container = pod["spec"], pod["spec"]["containers"][0]
        self._memory_limit = int(requested(pod, "memory", "limits"))
        self._status: Object = {"startTime": timestamp(), "conditions": pod["status"].get("conditions", [])}
        self._placed_at = self._start_at = self._probe_at = time.monotonic()
        self._kill_at: float | None = None
        self._waiting = {"reason": "ContainerCreating"}
        self._restarts, self._ready = 0, False
        self._restarts_itself = self._spec["restartPolicy"] == "Always"
        self._failure: Object = {}
        if fields := unsupported_fields(pod):
            self._failure = {"reason": "Unsupported", "message": f"The sandbox cannot honour {', '.join(fields)}."}
        elif pod["status"].get("phase") == "Running" and not self._restarts_itself:
            self._failure = {"reason": "Terminated", "message": "Pod was terminated in response to node shutdown."}

    @property
    def is_running(self) -> bool:
        return self.current is not None and self.current.ended is None

    def stop(self, grace_s: float) -> None:
        if self._kill_at is None and self.current:
            self.current.signal(signal.SIGTERM)
        self._kill_at = min(self._kill_at or float("inf"), time.monotonic() + grace_s)

    def tick(self) -> Object:
        """Starts, probes, restarts or kills the container as needed, and returns the pod's status."""
        now = time.monotonic()
        if self.is_running and now > self._placed_at + self._spec.get("activeDeadlineSeconds", float("inf")):
            self._failure = {"reason": "DeadlineExceeded", "message": "Pod was active longer than its deadline."}
            self.stop(self._spec["terminationGracePeriodSeconds"])
        if self._kill_at is not None:
            self._ready = False
            if self.current and now >= self._kill_at:
                self.current.signal(signal.SIGKILL)
        elif self.current is None:
            if now >= self._start_at and not self._failure:
                self._start()
        elif self.is_running:
            self.current.enforce(self._memory_limit)
            self._probe(now)
        elif self._restarts_itself:
            self.previous, self.current, self._ready = self.current, None, False
            self._start_at = now + min(_FIRST_BACKOFF_S * 2**self._restarts, 300)
            self._waiting, self._restarts = {"reason": "CrashLoopBackOff"}, self._restarts + 1
        self._status = self._describe()
        return self._status

    def _start(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        try:
            self.current = Container(*prepare(self._cluster, self._container, self._folder), self._folder)
        except (WaitingError, OSError) as error:
            reason, message = error.args if isinstance(error, WaitingError) else ("CreateContainerError", str(error))
            self._waiting = {"reason": reason, "message": message}
            self._start_at = time.monotonic() + _FIRST_BACKOFF_S

    def _probe(self, now: float) -> None:
        if not (probe := self._container.get("readinessProbe")):
            self._ready = True
        elif now >= self._probe_at:
            self._probe_at = now + (probe["periodSeconds"] if self._ready else 0.25)
            # One that is only slow to answer stays as it was.
            with suppress(httpx.TimeoutException):
                try:
                    self._ready = _HTTP.get("http://127.0.0.1:{port}{path}".format_map(probe["httpGet"])).is_success
                except (httpx.NetworkError, httpx.ProtocolError):
                    self._ready = False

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
        ready = self._ready and not ended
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
