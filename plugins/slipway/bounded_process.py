"""A child process for work that a stranger's input could make hang, fill the memory or crash.

It reads a request as JSON on each line, and answers on one.
"""

import json
import os
import resource
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any


class ProcessEndedError(Exception):
    def __init__(self, code: int) -> None:
        self.code, self.ran_too_long = code, code == -signal.SIGPROF


class BoundedProcess:
    """One that has ended is started again."""

    def __init__(self, script: str) -> None:
        self._script, self._one_at_a_time = script, threading.Lock()
        self._start()

    def ask(self, request: object) -> Any:
        with self._one_at_a_time:
            assert self._process.stdin
            assert self._process.stdout
            with suppress(BrokenPipeError):
                print(json.dumps(request), file=self._process.stdin, flush=True)
            if answer := self._process.stdout.readline():
                return json.loads(answer)
            code = self._process.wait()
            self._stop()
            self._start()
            raise ProcessEndedError(code)

    def _start(self) -> None:
        environment = {name: os.environ[name] for name in ("PATH", "LD_LIBRARY_PATH") if name in os.environ}
        # Airflow adds its plugins folder to the path only of its own processes.
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
        self._process = subprocess.Popen(
            [sys.executable, "-P", self._script],
            env=environment | {"OMP_NUM_THREADS": "1", "TRANSFORMERS_VERBOSITY": "error"},  # And no credentials.
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self._stop = weakref.finalize(self, _stop, self._process)


def answer_requests(answer: Callable[[Any], object], *, cpu_s: float, memory_bytes: int) -> None:
    """The child's side. `cpu_s` is for each request."""
    resource.setrlimit(resource.RLIMIT_DATA, (memory_bytes, memory_bytes))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # It ends when its input does.
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, cpu_s)  # Unhandled, the signal ends even a loop in C.
        found = answer(json.loads(line))
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(found), flush=True)


def _stop(process: subprocess.Popen[str]) -> None:
    with suppress(BrokenPipeError), process:
        process.kill()
