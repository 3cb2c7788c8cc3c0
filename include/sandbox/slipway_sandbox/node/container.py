"""One run of a container: its process, its output, its probes and how it ended."""

import os
import signal
import subprocess
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import httpx
import psutil

from slipway.cluster.api import Object
from slipway_sandbox.node.warm_start import WarmProcess
from slipway_sandbox.stand_ins import timestamp

_HTTP = httpx.Client(trust_env=False, limits=httpx.Limits(max_connections=None, max_keepalive_connections=0))
_FIRST_PERIOD_S = 0.25  # Until it first passes, so that small models deploy quickly.


def _start(command: list[str], environment: dict[str, str], folder: Path) -> subprocess.Popen[bytes] | WarmProcess:
    if WarmProcess.can_run(command):
        return WarmProcess(command, environment, folder)
    return subprocess.Popen(
        command,
        env=environment,
        cwd=folder,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )


def _kill_session(leader: int) -> None:
    """A container's other processes end with its first, even those in a process group of their own, as vLLM's are."""
    for pid in psutil.pids():
        with suppress(ProcessLookupError, PermissionError):
            if os.getsid(pid) == leader:
                os.killpg(os.getpgid(pid), signal.SIGKILL)


class Container:
    def __init__(self, command: list[str], environment: dict[str, str], folder: Path) -> None:
        self.started_at = timestamp()
        self.lines: deque[tuple[datetime, bytes]] = deque(maxlen=10_000)
        self.ended: Object | None = None
        self._out_of_memory = False
        self._process = _start(command, environment, folder)
        self.pid = self._process.pid
        threading.Thread(target=self._supervise, daemon=True).start()

    def signal(self, number: int) -> None:
        if not self.ended:
            self._process.send_signal(number)

    def enforce(self, memory_limit: int) -> None:
        with suppress(psutil.Error):
            if memory_limit and not self.ended and psutil.Process(self.pid).memory_info().rss > memory_limit:
                self._out_of_memory = True
                self.signal(signal.SIGKILL)

    def _supervise(self) -> None:
        reader = threading.Thread(target=self._read, daemon=True)
        reader.start()
        code = self._process.wait()
        _kill_session(self.pid)
        reader.join(2)
        self.ended = {
            "exitCode": code if code >= 0 else 128 - code,
            "reason": "OOMKilled" if self._out_of_memory else "Error" if code else "Completed",
            "startedAt": self.started_at,
            "finishedAt": timestamp(),
        }

    def _read(self) -> None:
        assert self._process.stdout
        with self._process.stdout as output:
            for line in output:
                self.lines.append((datetime.now(UTC), line))

    def termination_message(self) -> str:
        """What FallbackToLogsOnError keeps."""
        return b"".join(line for _, line in list(self.lines)[-80:])[-2048:].decode(errors="ignore")


class Probes:
    """As in the kubelet, a late answer is a failure, and `failureThreshold` of them in a row count.

    The readiness and liveness probes wait for the startup probe.
    """

    def __init__(self, spec: Object, container: Container, port: int | None) -> None:
        self.is_ready = False
        self._spec, self._container, self._port = spec, container, port
        threading.Thread(target=self._run, daemon=True).start()

    def _run(self) -> None:
        if (startup := self._spec.get("startupProbe")) and not next(self._results(startup), False):
            self._kill(startup)
            return
        if liveness := self._spec.get("livenessProbe"):
            threading.Thread(target=self._watch, args=(liveness,), daemon=True).start()
        readiness = self._spec.get("readinessProbe")
        for passes in self._results(readiness) if readiness else [True]:
            self.is_ready = passes

    def _watch(self, liveness: Object) -> None:
        if not all(self._results(liveness)):
            self._kill(liveness)

    def _kill(self, probe: Object) -> None:
        self._container.signal(signal.SIGTERM)
        time.sleep(probe.get("terminationGracePeriodSeconds", 30))
        self._container.signal(signal.SIGKILL)

    def _results(self, probe: Object) -> Iterator[bool]:
        """Each success, and each failure from the threshold on."""
        url, failing_since, period_s = f"http://127.0.0.1:{self._port}{probe['httpGet']['path']}", None, _FIRST_PERIOD_S
        patience_s = (probe["failureThreshold"] - 1) * probe["periodSeconds"]
        time.sleep(probe.get("initialDelaySeconds", 0))
        while not self._container.ended:
            began = time.monotonic()
            if _answers(url, probe["timeoutSeconds"]):
                failing_since, period_s = None, probe["periodSeconds"]
                yield True
            elif began - (failing_since := failing_since or began) >= patience_s:
                yield False
            time.sleep(max(0, began + period_s - time.monotonic()))


def _answers(url: str, timeout_s: float) -> bool:
    try:
        return not _HTTP.get(url, timeout=timeout_s).is_error
    except httpx.TransportError:
        return False
