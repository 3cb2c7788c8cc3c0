"""`slipway preflight` and `slipway try`: a run's own steps, with processes for pods and a folder for S3."""

import importlib.util
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import httpx
from huggingface_hub import get_token

from slipway.cli.display import err
from slipway.cluster import programs
from slipway.cluster.sizing import size_service
from slipway.core import naming
from slipway.core.accuracy import accuracy_warnings, build_figures
from slipway.core.default_reward import blame_default_reward
from slipway.core.errors import Failure, SlipwayError
from slipway.core.findings import Finding
from slipway.core.plan import BuildPlan, Plan
from slipway.core.report import Build, Report, Stage, Status
from slipway.core.stored import MANIFEST_NAME, SPEC_NAME, Manifest, Spec
from slipway.core.submission import Submission
from slipway.core.template_check import TemplateCheck
from slipway.core.text import printable
from slipway.hub.folder import FolderRepo, is_folder
from slipway.hub.remote import HubRepo
from slipway.hub.repo import Repo
from slipway.intake.validate import Validation, validate_file
from slipway.preflight import Preflight, run_preflight
from slipway.settings import Settings
from slipway.stress.gate import check_service

_MODULES = {
    "inspector": "slipway_predictor.inspection",
    "quantizer": "slipway_quantizer",
    "predictor": "slipway_predictor",
}
_INSPECTOR_NEEDS = ("torch", "transformers", "accelerate", "compressed_tensors", "slipway_predictor")
_SERVICE = "trial"
_DEVICE = "auto"
_MIN_START_S = 1800  # A laptop may be far slower than a pod.


def inspect(data: bytes, settings: Settings) -> tuple[Validation, Plan | None]:
    """What `admit`, `preflight` and `inspect` would find, except for what needs the ledger or the cluster."""
    validation = validate_file(data, settings, is_folder=is_folder)
    if validation.submission is None:
        return validation, None
    plan, errors, warnings = _preflight(validation.submission, settings)
    if plan and not _has_transformers():
        message = "transformers has not tried the model, which needs the extra `predictor`. A run will do that."
        warnings += (Finding(code="not_inspected", field=None, message=message),)
    elif plan:
        try:
            _inspect_builds(plan, validation.submission)
        except SlipwayError as error:
            plan, errors = None, (error,)
    found = tuple(map(Finding.of, errors))
    return Validation(submission=plan and plan.submission, errors=found, warnings=validation.warnings + warnings), plan


def _has_transformers() -> bool:
    return all(map(importlib.util.find_spec, _INSPECTOR_NEEDS))


def _inspect_builds(plan: Plan, asked: Submission) -> None:
    for build in plan.builds:
        try:
            with tempfile.TemporaryDirectory(prefix="slipway-inspect-") as scratch:
                options = programs.inspector_options(build, TemplateCheck.of(plan.submission, build.kind))
                _run_to_end("inspector", options, [build.repo], Path(scratch))
        except SlipwayError as error:
            error.field = error.field or f"{build.kind}_repo"
            raise blame_default_reward(error, asked) from None


def _run_to_end(role: str, options: list[str], paths: list[str], scratch: Path) -> None:
    # Unlike a repo's name, a folder's may begin with a dash.
    with _Process(role, [*options, "--", *paths], scratch) as running:
        running.process.wait()
        running.raise_if_failed()


def _preflight(submission: Submission, settings: Settings) -> Preflight:
    def open_repo(name: str, revision: str) -> Repo:
        if is_folder(name):
            return FolderRepo(name)
        return HubRepo(name, revision, endpoint=settings.hub_endpoint, token=get_token())

    return run_preflight(submission.with_defaults(settings), settings, open_repo, asked=submission)


class Trial:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._report: dict[str, Any] = {"submission_id": None, "run_id": None, "stages": [], "builds": []}
        self._stage = "preflight"

    def run(self, data: bytes) -> Report:
        try:
            with tempfile.TemporaryDirectory(prefix="slipway-try-") as scratch:
                self._run(data, Path(scratch))
        except SlipwayError as error:
            return Report(status=Status.FAILED, failure=error.at(self._stage), **self._report)
        return Report(status=Status.DEPLOYED, **self._report)

    def _run(self, data: bytes, scratch: Path) -> None:
        from slipway_sandbox.home import free_port

        with self._timed("preflight"):
            asked, plan = self._plan(data)
        submission = _named(plan.submission)
        self._report |= {"submission_id": submission.submission_id, "submission": submission}
        for module in _INSPECTOR_NEEDS:
            if not importlib.util.find_spec(module):
                raise ModuleNotFoundError(name=module)
        with self._timed("inspect"):
            _inspect_builds(plan, asked)
        with self._timed("quantize"):
            manifests = {build.kind: self._quantize(build, scratch) for build in plan.builds}
        uris: dict[str, str] = {kind: str(scratch / kind) for kind in manifests}
        (spec := scratch / SPEC_NAME).write_text(Spec.of(submission, _SERVICE, uris).model_dump_json())
        port, size = free_port(), size_service(plan, self._settings)
        arguments = programs.predictor_arguments(str(spec), size, _DEVICE, str(scratch / "served"), self._settings)
        with _Process("predictor", [*arguments, "--host=127.0.0.1", f"--port={port}"], scratch) as predictor:
            with self._timed("deploy"):
                _await_ready(predictor, url := f"http://127.0.0.1:{port}", max(size.running_s, _MIN_START_S))
            with self._timed("stress_check"):
                try:
                    self._report["stress"], fault = check_service(
                        url, _SERVICE, asked, submission, self._settings, manifests["model"]
                    )
                finally:
                    predictor.raise_if_failed()  # A crash explains more than a failed request does.
                if fault:
                    raise fault

    def _plan(self, data: bytes) -> tuple[Submission, Plan]:
        validation = validate_file(data, self._settings, is_folder=is_folder)
        self._report["warnings"] = validation.warnings
        found = _preflight(validation.accepted(), self._settings)
        self._report["warnings"] += found.warnings
        return validation.accepted(), found.accepted()

    def _quantize(self, build: BuildPlan, scratch: Path) -> Manifest:
        folder = str(scratch / build.kind)
        source, destination, *options = programs.quantizer_arguments(build, folder, _DEVICE)
        _run_to_end("quantizer", options, [source, destination], scratch)
        manifest = Manifest.read(Path(folder, MANIFEST_NAME).read_bytes())
        fields = build.model_dump(include=set(Build.model_fields)) | build_figures(manifest)
        self._report["builds"].append(made := Build(uri=folder, reused=False, **fields))
        self._report["warnings"] += accuracy_warnings([made])
        return manifest

    @contextmanager
    def _timed(self, stage: str) -> Iterator[None]:
        self._stage, started = stage, time.monotonic()
        err.print(f"  {stage}")
        try:
            yield
        finally:
            self._report["stages"].append(Stage(name=stage, seconds=round(time.monotonic() - started, 2)))


class _Process:
    """Stands in for a pod."""

    def __init__(self, role: str, arguments: list[str], scratch: Path) -> None:
        self._role, self._log = role, scratch / f"{role}.log"
        with self._log.open("wb") as log:
            command = [sys.executable, "-m", _MODULES[role], *arguments]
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
            raise programs.explain_predictor_exit(log, code)
        explain = programs.explain_inspector_exit if self._role == "inspector" else programs.explain_quantizer_exit
        raise explain(log, f"exit code {code}")


def _named(submission: Submission) -> Submission:
    repo = submission.model_repo
    name = Path(repo).resolve().name if is_folder(repo) else repo
    return submission.named(submission.submission_id or naming.submission_id(name, 1))


def _await_ready(predictor: _Process, url: str, running_s: int) -> None:
    deadline = time.monotonic() + running_s
    while time.monotonic() < deadline:
        predictor.raise_if_failed()
        with suppress(httpx.TransportError):
            httpx.get(url, trust_env=False)
            return
        time.sleep(0.25)
    raise programs.NotReadyError(running_s)
