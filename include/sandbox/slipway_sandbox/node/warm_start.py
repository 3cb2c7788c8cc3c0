"""Starts Slipway's images by forking a process that has imported their libraries, which saves seconds a pod."""

import multiprocessing
import os
import runpy
import sys
import tempfile
from contextlib import suppress
from multiprocessing import forkserver
from multiprocessing.connection import Connection
from pathlib import Path

from setproctitle import setproctitle

_PACKAGES = ("slipway_modeling", "slipway_predictor", "slipway_quantizer")
# A child imports the node's main module too, whose slow part is the mirror.
_PRELOADED = [__name__, "slipway_sandbox.stand_ins", "slipway_sandbox.node.preload"]
_CONTEXT = multiprocessing.get_context("forkserver")


def start_fork_server(home: Path) -> None:
    """It imports in the background. Libraries read HOME as they load, and a pod must not see the user's."""
    os.environ["HOME"] = str(home)
    _CONTEXT.set_forkserver_preload(_PRELOADED)
    forkserver.ensure_running()


class WarmProcess:
    """As much of `subprocess.Popen` as a container needs, for a command `python -m MODULE ARGUMENTS`."""

    @staticmethod
    def can_run(command: list[str]) -> bool:
        return command[:2] == [sys.executable, "-m"] and command[2].startswith(_PACKAGES)

    def __init__(self, command: list[str], environment: dict[str, str], folder: Path) -> None:
        reader, writer = _CONTEXT.Pipe(duplex=False)
        with reader, writer:
            self._process = _CONTEXT.Process(target=_run, args=(command[2:], environment, folder, writer), daemon=True)
            self._process.start()
            self.stdout = os.fdopen(os.dup(reader.fileno()), "rb")
        assert self._process.pid
        self.pid = self._process.pid

    def send_signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.kill(self.pid, number)

    def wait(self) -> int:
        self._process.join()
        return self._process.exitcode or 0


def _run(arguments: list[str], environment: dict[str, str], folder: Path, output: Connection) -> None:
    os.setsid()
    os.chdir(folder)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(output.fileno(), stream.fileno())
    setproctitle(" ".join(arguments))
    os.environ.clear()
    os.environ.update(environment)
    # These were read from the node's environment.
    tempfile.tempdir = None
    if (torch := sys.modules.get("torch")) and (threads := environment.get("OMP_NUM_THREADS")):
        torch.set_num_threads(int(threads))
    sys.argv = arguments
    runpy.run_module(arguments[0], run_name="__main__")
