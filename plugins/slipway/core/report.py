"""The report: everything that a submitter or a portal is told."""

from datetime import datetime
from enum import StrEnum

from slipway.core.errors import Code, Failure
from slipway.core.findings import Finding
from slipway.core.frozen import Frozen
from slipway.core.plan import Kind
from slipway.core.submission import Profile, Submission


class Status(StrEnum):
    PENDING = "pending"
    DEPLOYED = "deployed"
    FAILED = "failed"
    INACTIVE = "inactive"
    TORNDOWN = "torndown"


# A submission in one of these counts against quotas, and its id cannot be submitted again.
LIVE = (Status.PENDING, Status.DEPLOYED)


class Action(StrEnum):
    RETRY = "retry"
    RESUBMIT = "resubmit"
    REDEPLOY = "redeploy"
    DEACTIVATE = "deactivate"
    TEARDOWN = "teardown"


class Service(Frozen):
    name: str
    url: str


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


class Stress(Frozen):
    requests: int
    failed: int
    percentiles: dict[str, float]
    mean_s: float
    limit_s: float
    percentile: int
    """The percentile that is compared with the limit."""
    passed: bool
    latencies_s: tuple[float, ...]
    sample_replies: tuple[str, ...]
    bits_per_byte: float | None = None
    """How well the served model predicts a fixed text."""
    drift: float | None = None
    """The mean absolute difference between its log-probabilities of that text and the build's own."""


class Health(Frozen):
    """Of a deployed submission's service, as last seen."""

    ready: bool
    reason: str | None
    """Why it is not ready."""
    at: datetime


class Change(Frozen):
    status: Status
    at: datetime
    by: str


class Report(Frozen):
    submission_id: str | None
    run_id: str | None
    status: Status
    submission: Submission | None = None
    service: Service | None = None
    builds: tuple[Build, ...] = ()
    stages: tuple[Stage, ...] = ()
    stress: Stress | None = None
    failure: Failure | None = None
    warnings: tuple[Finding, ...] = ()
    history: tuple[Change, ...] = ()
    health: Health | None = None


class Summary(Frozen):
    """A row in the list of submissions."""

    submission_id: str
    status: Status
    model_repo: str
    model_name: str
    developer_uid: str | None
    failure_code: Code | None
    created_at: datetime
    health: Health | None = None


class Page(Frozen):
    submissions: tuple[Summary, ...]
    next_cursor: int | None


class Started(Frozen):
    """The Airflow run that carries out a request."""

    dag_id: str
    run_id: str
