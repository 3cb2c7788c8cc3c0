"""One run of a container: a process, its output and how it ended."""

import os
import signal
import subprocess
import threading
from collections import deque
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import psutil

from slipway.cluster.api import Object
from slipway_sandbox.node.warm_start import WarmProcess
from slipway_sandbox.stand_ins import timestamp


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
