"""The report: everything that a submitter or a portal is told."""

from datetime import datetime
from enum import StrEnum
from typing import Annotated

from pydantic import AwareDatetime, BeforeValidator, Field

from slipway.core.errors import Code, Failure
from slipway.core.findings import Finding
from slipway.core.frozen import Frozen
from slipway.core.plan import Kind
from slipway.core.replicas import Replicas
from slipway.core.submission import Profile, Submission
from slipway.core.usage import GpuSeconds
from slipway.core.workload import Workload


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


class Outcome(StrEnum):
    """How a run ended, whatever has become of its submission since."""

    PASSED = "passed"
    FAILED = "failed"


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
    requests_per_s: float | None = None
    """The most that one replica served within the latency limit."""
    concurrency: int | None = None
    """How many requests were open at once for that."""
    workload: Workload | None = None
    """The size of the requests. None in a report from ledger 0004, where they had the submission's limits."""
    full_window_s: float | None = None
    """How long one prompt of `max_input_tokens` took. None where that needed no proof."""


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
    failure: Failure | None = None
    warnings: tuple[Finding, ...] = ()
    history: tuple[Change, ...] = ()
    health: Health | None = None
    gpu_seconds: GpuSeconds = Field(default_factory=GpuSeconds)
    endpoints: tuple[str, ...] = ()
    replicas: Replicas | None = None
    """As asked for."""
    submitted_by: str | None = None
    """The Airflow user who triggered its first run."""
    tries: tuple[Try, ...] = ()
    """The latest that have ended, oldest first: of a submission's deploy runs, or of the run that was asked about."""


def _blank_to_none(value: object) -> object:
    """A form sends its empty fields too, and Postgres cannot search for NUL."""
    return (value.replace("\0", "").strip() or None) if isinstance(value, str) else value


BlankIsNone = BeforeValidator(_blank_to_none)


class Filters(Frozen):
    """Which submissions or runs a list shows."""

    status: Annotated[Status | None, BlankIsNone] = None
    outcome: Annotated[Outcome | None, BlankIsNone] = Field(None, description="How the run ended.")
    developer: Annotated[str | None, BlankIsNone] = None
    code: Annotated[Code | None, BlankIsNone] = Field(None, description="A failure code.")
    search: Annotated[str | None, BlankIsNone] = Field(None, description="Part of an id, name, repo or developer.")
    before: Annotated[AwareDatetime | None, BlankIsNone] = Field(None, description="Only those created earlier.")
    cursor: int | None = Field(None, ge=0, lt=2**63, description="The `next_cursor` of the page before.")
    limit: int = Field(50, ge=1, le=200)

    def as_query(self) -> dict[str, str | int]:
        return self.model_dump(mode="json", exclude_defaults=True)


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
    endpoints: tuple[str, ...] = ()


class Page(Frozen):
    submissions: tuple[Summary, ...]
    next_cursor: int | None


class RunSummary(Frozen):
    """A row in the list of deploy runs. A refused run has no submission, and only the names that could be read."""

    run_id: str
    submission_id: str | None
    status: Status
    model_repo: str | None
    model_name: str | None
    developer_uid: str | None
    failure_code: Code | None
    created_at: datetime


class RunPage(Frozen):
    runs: tuple[RunSummary, ...]
    next_cursor: int | None


class Log(Frozen):
    name: str
    """A task's, such as `quantize[model]` or `deploy (try 1)`, or `pod/` and the name of a pod that still exists."""
    lines: tuple[str, ...]


class Logs(Frozen):
    logs: tuple[Log, ...]


class Started(Frozen):
    """The Airflow run that carries out a request."""

    dag_id: str
    run_id: str
