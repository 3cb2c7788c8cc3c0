"""The report: everything that a submitter or a portal is told."""

from datetime import datetime

from pydantic import Field

from slipway.accounts.usage import GpuSeconds
from slipway.arenas.arena import Membership
from slipway.chat.abilities import Abilities
from slipway.core.errors import Failure
from slipway.core.findings import Finding
from slipway.core.frozen import Frozen
from slipway.evaluation.stress import Stress
from slipway.serving.feedback import Thumbs
from slipway.serving.replicas import ReportedReplicas
from slipway.serving.service import Health, Service
from slipway.submission.model import Kind, Profile, Submission
from slipway.submission.status import Status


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
    tries: tuple[Try, ...] = ()
    """The latest that have ended, oldest first: of a submission's deploy runs, or of the run that was asked about."""
