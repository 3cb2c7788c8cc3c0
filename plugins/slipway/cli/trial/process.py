"""A pod's program, run as a child process."""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Self

import httpx

from slipway.cli.display import err
from slipway.cluster.state import exits
from slipway.core.errors import Failure, SlipwayError
from slipway.core.text import printable
from slipway.planning.blame import blame_build
from slipway.planning.plan import BuildPlan
from slipway.submission.model import Submission

_MODULES = {
    "inspector": "slipway_predictor.inspection",
    "quantizer": "slipway_quantizer",
    "predictor": "slipway_predictor",
}


class Process:
    def __init__(self, role: str, options: list[str], scratch: Path) -> None:
        self._role, self._log = role, scratch / f"{role}.log"
        with self._log.open("wb") as log:
            command = [sys.executable, "-m", _MODULES[role], *options]
            self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(20)
        self.process.kill()
        self.process.wait()

    def raise_if_failed(self) -> None:
        if not (returned := self.process.poll()):
            return
        code = returned if returned > 0 else 128 - returned  # A signal, as Kubernetes reports it.
        log = self._log.read_text(errors="replace")
        if not Failure.from_log(log):
            err.print(printable(log[-1000:]))  # The scratch folder is about to be deleted.
        if self._role == "predictor":
            raise exits.explain_predictor_exit(log, code)
        explain = exits.explain_inspector_exit if self._role == "inspector" else exits.explain_quantizer_exit
        raise explain(log, f"exit code {code}")

    def await_ready(self, url: str, running_s: int) -> None:
        deadline = time.monotonic() + running_s
        while time.monotonic() < deadline:
            self.raise_if_failed()
            with suppress(httpx.TransportError):
                httpx.get(url, trust_env=False)
                return
            time.sleep(0.25)
        raise exits.NotReadyError(running_s)


def run_for_build(role: str, build: BuildPlan, options: list[str], paths: list[str], asked: Submission) -> None:
    """Runs the inspector or the quantizer to its end."""
    # Unlike a repo's name, a folder's may begin with a dash.
    with (
        tempfile.TemporaryDirectory(prefix=f"slipway-{role}-") as scratch,
        Process(role, [*options, "--", *paths], Path(scratch)) as running,
    ):
        running.process.wait()
        try:
            running.raise_if_failed()
        except SlipwayError as error:
            raise blame_build(error, build.kind, asked) from None
