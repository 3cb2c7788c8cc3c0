"""Takes a submission through the stages of a run that need no cluster."""

import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from slipway.cli.display import err
from slipway.cli.trial import checks
from slipway.cli.trial.process import Process, run_for_build
from slipway.cluster.objects import arguments
from slipway.core.dags import STAGES
from slipway.core.errors import SlipwayError
from slipway.evaluation.gate.check import check_service
from slipway.hub.folder_repo import is_folder
from slipway.planning.sizing import size_service
from slipway.reports.accuracy import accuracy_warnings, build_figures
from slipway.reports.report import Build, Report, Stage
from slipway.settings import Settings
from slipway.storage.formats import MANIFEST_NAME, SPEC_NAME, Manifest, Spec
from slipway.submission import naming
from slipway.submission.intake.validate import validate_file
from slipway.submission.model import Submission
from slipway.submission.status import Status

_SERVICE = "trial"
_DEVICE = "auto"
_MIN_START_S = 1800  # A laptop may be far slower than a pod.


def try_file(data: bytes, settings: Settings) -> Report:
    with ExitStack() as stack:
        trial = _Trial(data, settings, stack)
        for name in filter(trial.steps.get, STAGES):
            err.print(f"  {name}")
            started = time.monotonic()
            try:
                trial.steps[name]()
            except SlipwayError as error:
                trial.report |= {"status": Status.FAILED, "failure": error.at(name)}
                break
            finally:
                trial.report["stages"].append(Stage(name=name, seconds=round(time.monotonic() - started, 2)))
    return Report(**trial.report)


class _Trial:
    def __init__(self, data: bytes, settings: Settings, stack: ExitStack) -> None:
        self._data, self._settings, self._stack = data, settings, stack
        self._scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slipway-try-")))
        self._manifests: dict[str, Manifest] = {}
        self.report: dict[str, Any] = {"submission_id": None, "run_id": None, "status": Status.DEPLOYED}
        self.report |= {"stages": [], "builds": []}
        steps = self.preflight, self.inspect, self.quantize, self.deploy, self.stress_check
        self.steps: dict[str, Callable[[], None]] = {step.__name__: step for step in steps}

    def preflight(self) -> None:
        validation = validate_file(self._data, self._settings, is_folder=is_folder)
        self.report["warnings"] = validation.warnings
        self._asked = validation.accepted()
        found = checks.preflight(self._asked.model_copy(update={"placement": "dedicated"}), self._settings)
        self.report["warnings"] += found.warnings
        self._plan = found.accepted()
        self._served = _named(self._plan.submission)
        self.report |= {"submission_id": self._served.submission_id, "submission": self._served}

    def inspect(self) -> None:
        if missing := checks.missing_library():
            raise ModuleNotFoundError(name=missing)
        checks.inspect_builds(self._plan, self._asked, self._settings)

    def quantize(self) -> None:
        for build in self._plan.builds:
            folder = self._scratch / build.kind
            source, destination, *options = arguments.quantizer_arguments(build, str(folder), _DEVICE)
            run_for_build("quantizer", build, options, [source, destination], self._asked)
            self._manifests[build.kind] = manifest = Manifest.read((folder / MANIFEST_NAME).read_bytes())
            fields = build.model_dump(include=set(Build.model_fields)) | build_figures(manifest)
            self.report["builds"].append(made := Build(uri=str(folder), reused=False, **fields))
            self.report["warnings"] += accuracy_warnings([made])

    def deploy(self) -> None:
        from slipway_sandbox.home import free_port

        uris = {kind: str(self._scratch / kind) for kind in self._manifests}
        (spec := self._scratch / SPEC_NAME).write_text(Spec.of(self._served, _SERVICE, uris).model_dump_json())
        port, size = free_port(), size_service(self._plan, self._settings)
        options = arguments.predictor_arguments(str(spec), size, _DEVICE, str(self._scratch / "served"), self._settings)
        options += ["--host=127.0.0.1", f"--port={port}"]
        self._url = f"http://127.0.0.1:{port}"
        self._predictor = self._stack.enter_context(Process("predictor", options, self._scratch))
        self._predictor.await_ready(self._url, max(size.running_s, _MIN_START_S))

    def stress_check(self) -> None:
        try:
            self.report["stress"], fault = check_service(
                self._url, _SERVICE, self._asked, self._served, self._settings, self._manifests["model"]
            )
        finally:
            self._predictor.raise_if_failed()  # A crash explains more than a failed request does.
        if fault:
            raise fault


def _named(submission: Submission) -> Submission:
    repo = submission.model_repo
    name = Path(repo).resolve().name if is_folder(repo) else repo
    return submission.named(submission.submission_id or naming.submission_id(name, 1))
