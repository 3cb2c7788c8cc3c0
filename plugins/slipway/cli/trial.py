"""`slipway try`: the stages of a run that need no cluster, with the pods' programs as child processes."""

import importlib.util
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

import httpx

from slipway.cli.display import err
from slipway.cli.local_model import TrialSuite
from slipway.cluster.objects import arguments
from slipway.cluster.state import exits
from slipway.core.collection import without_garbage_collection
from slipway.core.dags import STAGES
from slipway.core.errors import Failure, SlipwayError
from slipway.core.findings import Finding
from slipway.core.text import printable
from slipway.evaluation.gate.check import check_service
from slipway.evaluation.gate.quality import check_accuracy
from slipway.evaluation.suites.runner import Service
from slipway.hub.repo import is_folder
from slipway.planning.blame import blame_build
from slipway.planning.builds.sources import open_source
from slipway.planning.plan import BuildPlan, CacheNeed, Plan
from slipway.planning.preflight import Preflight, run_preflight
from slipway.planning.sizing import size_service, with_cache_needs
from slipway.reports.report import Build, Report, Stage, accuracy_warnings, build_figures
from slipway.settings import Settings
from slipway.storage.formats import MANIFEST_NAME, SPEC_NAME, Manifest, Spec
from slipway.submission import naming
from slipway.submission.intake.validate import Validation, validate, validate_file
from slipway.submission.model import Submission
from slipway.submission.status import Status

_MODULES = {
    "inspector": "slipway_predictor.inspection",
    "quantizer": "slipway_quantizer",
    "predictor": "slipway_predictor",
}
_INSPECTOR_NEEDS = ("torch", "transformers", "accelerate", "compressed_tensors", "slipway_predictor")
_SERVICE = "trial"
_DEVICE = "auto"
_MIN_START_S = 1800  # A laptop may be far slower than a pod.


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

    def read_log(self) -> str:
        return self._log.read_text(errors="replace")

    def raise_if_failed(self) -> None:
        if not (returned := self.process.poll()):
            return
        code = returned if returned > 0 else 128 - returned  # A signal, as Kubernetes reports it.
        log = self.read_log()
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


def run_for_build(role: str, build: BuildPlan, options: list[str], paths: list[str], asked: Submission) -> str:
    """Runs the inspector or the quantizer to its end, and returns its log."""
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
        return running.read_log()


def check_file(data: bytes, settings: Settings) -> Validation:
    validation = validate_file(data, settings, is_folder=is_folder)
    if validation.submission is None:
        return validation
    plan, errors, warnings = preflight(validation.submission, settings)
    if plan and missing_library():
        message = "transformers has not tried the model, which needs the extra `predictor`. A run will do that."
        warnings += (Finding(code="not_inspected", field=None, message=message),)
    elif plan:
        try:
            inspect_builds(plan, validation.submission, settings)
        except SlipwayError as error:
            plan, errors = None, (error,)
    found = tuple(map(Finding.of, errors))
    return Validation(submission=plan and plan.submission, errors=found, warnings=validation.warnings + warnings)


def missing_library() -> str | None:
    return next((name for name in _INSPECTOR_NEEDS if not importlib.util.find_spec(name)), None)


def preflight(submission: Submission, settings: Settings) -> Preflight:
    with without_garbage_collection():
        return run_preflight(submission.with_defaults(settings), settings, open_source, asked=submission)


def inspect_builds(plan: Plan, asked: Submission, settings: Settings) -> Plan:
    for build in plan.builds:
        options = arguments.inspector_options(plan, build.kind, settings)
        log = run_for_build("inspector", build, options, [build.repo], asked)
        plan = with_cache_needs(plan, CacheNeed.all_in(log), settings)
    return plan


@contextmanager
def trying(
    record: Callable[[], object], settings: Settings, suite: TrialSuite | None = None, port: int | None = None
) -> Iterator[tuple[Report, "Served | None"]]:
    """Within the block the model is still served, if it has started and not crashed."""
    with ExitStack() as stack:
        trial = _Trial(record, settings, suite, stack, port)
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
        is_up = trial.served and trial.served.predictor.process.poll() is None
        yield Report(**trial.report), trial.served if is_up else None


class Served(NamedTuple):
    url: str
    predictor: Process

    def wait(self) -> None:
        """Until Ctrl-C, or until it crashes."""
        with suppress(KeyboardInterrupt):
            self.predictor.process.wait()
            self.predictor.raise_if_failed()


class _Trial:
    def __init__(
        self,
        record: Callable[[], object],
        settings: Settings,
        suite: TrialSuite | None,
        stack: ExitStack,
        port: int | None,
    ) -> None:
        self._record, self._settings, self._stack, self._port = record, settings, stack, port
        self.served: Served | None = None
        self._scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slipway-try-")))
        self._manifests: dict[str, Manifest] = {}
        self.report: dict[str, Any] = {"submission_id": None, "run_id": None, "status": Status.DEPLOYED}
        self.report |= {"stages": [], "builds": []}
        steps = self.preflight, self.inspect, self.quantize, self.deploy, self.stress_check
        self.steps: dict[str, Callable[[], None]] = {step.__name__: step for step in steps}
        if suite:
            self.steps["evaluate"] = lambda: self.evaluate(suite)

    def preflight(self) -> None:
        validation = validate(self._record(), self._settings, is_folder=is_folder)
        self.report["warnings"] = validation.warnings
        self._asked = validation.accepted()
        found = preflight(self._asked.model_copy(update={"placement": "dedicated"}), self._settings)
        self.report["warnings"] += found.warnings
        if self._asked.placement == "shared":
            message = "It is tried on a service of its own. Whether it can share one is checked when it is submitted."
            self.report["warnings"] += (Finding(code="tried_alone", field="placement", message=message),)
        if self._asked.evals:
            message = "Its suites are kept by the platform, and are not run here. Give a suite's file with --suite."
            self.report["warnings"] += (Finding(code="not_evaluated", field="evals", message=message),)
        if self._asked.calibration:
            message = "That suite is kept by the platform, so here it is calibrated on the package's text."
            self.report["warnings"] += (Finding(code="not_calibrated", field="calibration", message=message),)
        self._plan = found.accepted()
        self._served = _named(self._plan.submission)
        self.report |= {"submission_id": self._served.submission_id, "submission": self._served}

    def inspect(self) -> None:
        if missing := missing_library():
            raise ModuleNotFoundError(name=missing)
        self._plan = inspect_builds(self._plan, self._asked, self._settings)

    def quantize(self) -> None:
        for build in self._plan.builds:
            folder = self._scratch / build.kind
            source, destination, *options = arguments.quantizer_arguments(build, str(folder), _DEVICE)
            run_for_build("quantizer", build, options, [source, destination], self._asked)
            self._manifests[build.kind] = manifest = Manifest.read((folder / MANIFEST_NAME).read_bytes())
            fields = build.model_dump(include=set(Build.model_fields)) | build_figures(manifest)
            self.report["builds"].append(made := Build(uri=str(folder), reused=False, **fields))
            self.report["warnings"] += accuracy_warnings([made])
            if build.kind == "model":
                check_accuracy(manifest, self._asked)

    def deploy(self) -> None:
        from slipway_sandbox.home import free_port

        uris = {kind: str(self._scratch / kind) for kind in self._manifests}
        served = Spec.of(self._served, _SERVICE, uris, images=self._plan.takes_images)
        (spec := self._scratch / SPEC_NAME).write_text(served.model_dump_json())
        port, size = self._port or free_port(), size_service(self._plan, self._settings)
        options = arguments.predictor_arguments(str(spec), size, _DEVICE, str(self._scratch / "served"), self._settings)
        options += ["--host=127.0.0.1", f"--port={port}"]
        self._url = f"http://127.0.0.1:{port}"
        self._predictor = self._stack.enter_context(Process("predictor", options, self._scratch))
        self._predictor.await_ready(self._url, max(size.running_s, _MIN_START_S))
        self.served = Served(self._url, self._predictor)

    def stress_check(self) -> None:
        try:
            self.report["stress"], fault = check_service(
                self._url, _SERVICE, self._asked, self._served, self._settings, self._manifests["model"]
            )
        finally:
            self._predictor.raise_if_failed()  # A crash explains more than a failed request does.
        if fault:
            raise fault

    def evaluate(self, suite: TrialSuite) -> None:
        at_once, is_sampled = self.report["stress"].concurrency, not self._served.generation_params.greedy
        try:
            found = suite.run(Service(str(self._served.submission_id), self._url, dict, at_once, is_sampled))
        finally:
            self._predictor.raise_if_failed()
        self.report["evals"] = [found]
        if found and (worse := found.failure):
            raise SlipwayError(worse.code, worse.message, "Improve the model, or lower --min-score.")


def _named(submission: Submission) -> Submission:
    repo = submission.model_repo
    name = Path(repo).resolve().name if is_folder(repo) else repo
    return submission.named(submission.submission_id or naming.submission_id(name, 1))
