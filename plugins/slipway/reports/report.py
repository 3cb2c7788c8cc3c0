"""The report and the logs: everything that a submitter or a portal is told."""

from collections.abc import Iterable
from datetime import datetime
from typing import Any

from pydantic import Field

from slipway.accounts.usage import GpuSeconds
from slipway.arenas.arena import Membership
from slipway.chat.protocol import Abilities
from slipway.core.errors import Failure, Owner
from slipway.core.findings import Finding
from slipway.core.frozen import Frozen
from slipway.evaluation.stress import Stress
from slipway.evaluation.suites.results import Evaluation
from slipway.serving.feedback import Thumbs
from slipway.serving.service import Health, ReportedReplicas, Service
from slipway.storage.formats import Manifest
from slipway.submission.model import Kind, Profile, Submission
from slipway.submission.status import Status

_WITHHELD = "Only those who can read its repo are shown the details."
HIGH_KL = 0.1


class Build(Frozen):
    kind: Kind
    repo: str
    commit: str
    profile: Profile
    uri: str
    reused: bool
    source_bytes: int | None = None
    stored_bytes: int | None = None
    calibrated: bool = False
    kl: float | None = None
    """From the original, in nats a token. None if the build was not measured."""


class Stage(Frozen):
    name: str
    seconds: float
    started_at: datetime | None = None
    running: bool = False


class Change(Frozen):
    status: Status
    at: datetime
    by: str


class Try(Frozen):
    """How one try of a run ended. Clearing a run's tasks begins another."""

    run_id: str
    number: int
    status: Status
    """The submission's, at that time."""
    failure: Failure | None
    """None if the try passed."""
    ended_at: datetime


class Report(Frozen):
    submission_id: str | None
    run_id: str | None
    status: Status
    submission: Submission | None = None
    service: Service | None = None
    builds: tuple[Build, ...] = ()
    stages: tuple[Stage, ...] = ()
    stress: Stress | None = None
    abilities: Abilities | None = None
    """None until the gate has tried them."""
    evals: tuple[Evaluation, ...] = ()
    """The latest on each suite, without the text of any case or reply."""
    failure: Failure | None = None
    warnings: tuple[Finding, ...] = ()
    history: tuple[Change, ...] = ()
    health: Health | None = None
    gpu_seconds: GpuSeconds = Field(default_factory=GpuSeconds)
    endpoints: tuple[str, ...] = ()
    replicas: ReportedReplicas | None = None
    thumbs: Thumbs | None = None
    arena: Membership | None = None
    submitted_by: str | None = None
    """The Airflow user who triggered its first run."""
    owner: str | None = None
    """A user, or `team:` and a team's name."""
    text_withheld: bool = False
    """True if the reader may not read the model's repo, and so is shown nothing that could quote it."""
    tries: tuple[Try, ...] = ()
    """The latest that have ended, oldest first: of a submission's deploy runs, or of the run that was asked about."""

    def without_text(self) -> "Report":
        """Without its templates, stop words and sample replies, or the messages that could quote them."""
        tries = tuple(each.model_copy(update={"failure": _without_message(each.failure)}) for each in self.tries)
        withheld = {
            "submission": self.submission and self.submission.without_text(),
            "stress": self.stress and self.stress.model_copy(update={"sample_replies": ()}),
            "failure": _without_message(self.failure),
            "warnings": tuple(each.model_copy(update={"message": _WITHHELD}) for each in self.warnings),
        }
        return self.model_copy(update=withheld | {"tries": tries, "text_withheld": True})


def _without_message(failure: Failure | None) -> Failure | None:
    is_about_the_model = failure and failure.owner is Owner.SUBMITTER
    return failure.model_copy(update={"message": _WITHHELD}) if failure and is_about_the_model else failure


class Log(Frozen):
    name: str
    """A task's, such as `quantize[model]` or `deploy (try 1)`, or `pod/` and the name of a pod that still exists."""
    lines: tuple[str, ...]


class Logs(Frozen):
    logs: tuple[Log, ...]


def build_figures(manifest: Manifest) -> dict[str, Any]:
    """Fields of `Build`."""
    return {
        "source_bytes": manifest.source_bytes,
        "stored_bytes": manifest.stored_bytes,
        "calibrated": bool(manifest.calibration),
        "kl": manifest.measurements.kl if manifest.measurements else None,
    }


def accuracy_warnings(builds: Iterable[Build]) -> tuple[Finding, ...]:
    return tuple(_high_kl(build) for build in builds if (build.kl or 0) > HIGH_KL)


def _high_kl(build: Build) -> Finding:
    could_calibrate = build.profile is Profile.W4A16 and not build.calibrated
    message = (
        f"As {build.profile}, {build.repo} is far from its original: the KL divergence is {build.kl:.2f} nats a token, "
        f"and over {HIGH_KL:g} counts as high. Choose a finer profile{', or set calibrate' if could_calibrate else ''}."
    )
    return Finding(code="high_kl", field="profile", message=message)
