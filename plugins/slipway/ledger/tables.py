"""The tables. A change here needs a migration in `migrations/versions`."""

from datetime import UTC, date, datetime
from enum import StrEnum
from typing import Any, ClassVar

from pydantic import TypeAdapter
from sqlalchemy import (
    JSON,
    BigInteger,
    ColumnElement,
    DateTime,
    Enum,
    ForeignKey,
    Index,
    Text,
    TypeDecorator,
    and_,
    text,
    type_coerce,
)
from sqlalchemy.ext.hybrid import hybrid_property
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship

from slipway.arenas.arena import Rules
from slipway.core.errors import Code, Failure
from slipway.core.findings import Finding
from slipway.evaluation.stress import Stress
from slipway.planning.plan import Plan
from slipway.planning.pool import Pool
from slipway.reports.report import Report
from slipway.serving.canary import CanaryState
from slipway.serving.endpoints import EndpointAction
from slipway.serving.replicas import Replicas
from slipway.serving.service import Health
from slipway.storage.formats import Manifest
from slipway.submission.model import Kind, Profile, Submission
from slipway.submission.status import Status

SEARCHED = ("id", "model_repo", "model_name", "developer_uid")
SEARCHED_IN_RUNS = ("run_id", "submission_id", *SEARCHED[1:])


def now() -> datetime:
    return datetime.now(UTC)


class Closing(StrEnum):
    """The kind of cleanup that a submission has begun and not yet finished."""

    FAILURE = "failure"
    DEACTIVATION = "deactivation"
    TEARDOWN = "teardown"


class BuildState(StrEnum):
    BUILDING = "building"
    COMPLETE = "complete"
    DAMAGED = "damaged"
    """It was complete, but its objects have since been lost or changed. Nothing claims it anew."""
    DELETING = "deleting"
    DELETED = "deleted"


class Document(TypeDecorator[Any]):
    """A model as `json`, which unlike `jsonb` keeps every character of a submitter's text."""

    impl = JSON(none_as_null=True)
    cache_ok = True

    def __init__(self, model: Any, only_given: bool = False) -> None:
        super().__init__()
        self.model, self.only_given = model, only_given
        self._adapter: TypeAdapter[Any] = TypeAdapter(model)

    def process_bind_param(self, value: Any, dialect: object) -> Any:
        return None if value is None else self._adapter.dump_python(value, mode="json", exclude_unset=self.only_given)

    def process_result_value(self, value: Any, dialect: object) -> Any:
        return None if value is None else self._adapter.validate_python(value)


def _by_value(members: type[StrEnum]) -> Enum:
    return Enum(members, native_enum=False, length=32, values_callable=lambda each: list(map(str, each)))


def _search_index(name: str, columns: tuple[str, ...]) -> Index:
    return Index(name, *columns, postgresql_using="gin", postgresql_ops=dict.fromkeys(columns, "gin_trgm_ops"))


class Base(DeclarativeBase):
    type_annotation_map: ClassVar[dict[Any, Any]] = {
        str: Text,
        Kind: Text,
        int: BigInteger,
        datetime: DateTime(timezone=True),
        **{
            members: _by_value(members)
            for members in (BuildState, CanaryState, Closing, Code, EndpointAction, Profile, Status)
        },
        **{
            model: Document(model)
            for model in (Failure, Health, Manifest, Plan, Pool, Replicas, Report, Rules, Stress, Submission)
        },
        tuple[Finding, ...]: Document(tuple[Finding, ...]),
        dict[str, str]: Document(dict[str, str]),
        dict[int, int]: Document(dict[int, int]),
        tuple[str, ...]: Document(tuple[str, ...]),
    }


class RunRow(Base):
    __tablename__ = "slipway_runs"
    __table_args__ = (
        Index("slipway_runs_by_name", "run_id", "dag_id", "fingerprint", unique=True),
        Index("slipway_runs_by_request", "request_for", "requested_at"),
        Index("slipway_runs_refused", "id", postgresql_where=text("submission_id IS NULL AND failure IS NOT NULL")),
        Index("slipway_runs_cancelling", "cancels", postgresql_where=text("cancels IS NOT NULL")),
        Index("slipway_runs_by_status", "status", "id"),
        Index("slipway_runs_by_developer", "developer_uid", "id"),
        Index("slipway_runs_by_failure", "failure_code", "id"),
        Index("slipway_runs_failed", "id", postgresql_where=text("failure_code IS NOT NULL")),
        Index("slipway_runs_not_failed", "id", postgresql_where=text("failure_code IS NULL AND status IS NOT NULL")),
        _search_index("slipway_runs_by_text", SEARCHED_IN_RUNS),
    )

    id: Mapped[int] = mapped_column(primary_key=True)
    dag_id: Mapped[str]
    run_id: Mapped[str]
    fingerprint: Mapped[str]
    """Distinguishes this run from a deleted run that had the same id."""
    created_at: Mapped[datetime] = mapped_column(default=now)
    requested_at: Mapped[datetime] = mapped_column(default=now)
    """When the run was triggered, which may be long before its first task. Clearing it does not change this."""
    request_for: Mapped[str | None]
    """The submission that the run asked to deploy or to end, even if it never became its current run."""
    submission_id: Mapped[str | None]
    attempt: Mapped[int] = mapped_column(default=0)
    cleaned_up: Mapped[bool] = mapped_column(default=False)
    """True once this attempt has finished its cleanup."""
    failure: Mapped[Failure | None]
    """A failure of the run and not of its submission: it was refused, was taken over, or its teardown failed."""
    warnings: Mapped[tuple[Finding, ...]] = mapped_column(default=())
    user_name: Mapped[str | None]
    """The Airflow user who triggered it."""
    cancels: Mapped[str | None]
    """The id of the deploy run that this teardown run was asked to cancel."""
    failure_field: Mapped[str | None]
    """The field of the submission that its failure points at."""

    # What the list of runs filters by. Only a deploy run has these.
    status: Mapped[Status | None]
    failure_code: Mapped[Code | None]
    model_repo: Mapped[str | None]
    model_name: Mapped[str | None]
    developer_uid: Mapped[str | None]

    def is_before(self, other: "RunRow") -> bool:
        """Whether it was requested earlier."""
        return (self.requested_at, self.id) < (other.requested_at, other.id)


class TryRow(Base):
    """How one try of a run ended. It never changes, whatever becomes of the run or its submission."""

    __tablename__ = "slipway_tries"

    run: Mapped[int] = mapped_column(ForeignKey(RunRow.id), primary_key=True)
    number: Mapped[int] = mapped_column(primary_key=True)
    submission_id: Mapped[str | None] = mapped_column(index=True)
    attempt: Mapped[int]
    failure: Mapped[Failure | None]
    """None if it passed. A teardown can pass while its report has the submission's earlier failure."""
    report: Mapped[Report]
    ended_at: Mapped[datetime] = mapped_column(default=now)


class StageRow(Base):
    __tablename__ = "slipway_stages"

    run: Mapped[int] = mapped_column(ForeignKey(RunRow.id), primary_key=True)
    name: Mapped[str] = mapped_column(primary_key=True)
    map_index: Mapped[int] = mapped_column(primary_key=True)
    started_at: Mapped[datetime]
    ended_at: Mapped[datetime | None]


class ServiceRow(Base):
    """An InferenceService. Runs say what it should be, and the reconciler says what it saw."""

    __tablename__ = "slipway_services"
    __table_args__ = (Index("slipway_services_running", "name", postgresql_where=text("attempt IS NOT NULL")),)

    name: Mapped[str] = mapped_column(primary_key=True)

    # What is asked for. Its submissions say how many replicas.
    pool: Mapped[Pool | None]
    """None unless it is shared."""
    attempt: Mapped[int | None]
    """That of its one submission, or 1 if it is shared. None while it should not exist."""

    # What was seen.
    seen_at: Mapped[datetime | None]
    url: Mapped[str | None]
    health: Mapped[Health | None]
    ready_replicas: Mapped[int | None]
    health_alerted: Mapped[bool] = mapped_column(default=False)
    """True once on-call has been told of the present outage."""
    wake_s: Mapped[float | None]


class SubmissionRow(Base):
    __tablename__ = "slipway_submissions"
    __table_args__ = (
        Index("slipway_submissions_by_status", "status", "number"),
        Index("slipway_submissions_by_developer", "developer_uid", "number"),
        Index("slipway_submissions_by_failure", "failure_code", "number"),
        Index("slipway_submissions_by_repo", "repo_slug", "version"),
        Index("slipway_submissions_failed", "number", postgresql_where=text("failure_code IS NOT NULL")),
        Index("slipway_submissions_not_failed", "number", postgresql_where=text("failure_code IS NULL")),
        _search_index("slipway_submissions_by_text", SEARCHED),
    )

    number: Mapped[int] = mapped_column(primary_key=True)
    id: Mapped[str] = mapped_column(unique=True)
    service_name: Mapped[str] = mapped_column(ForeignKey(ServiceRow.name), index=True)
    service: Mapped[ServiceRow] = relationship(lazy="joined", innerjoin=True)
    repo_slug: Mapped[str]
    version: Mapped[int]
    model_repo: Mapped[str]
    model_name: Mapped[str]
    developer_uid: Mapped[str | None]
    asked: Mapped[Submission] = mapped_column(Document(Submission, only_given=True))
    """As it was submitted, without the platform's defaults. A resubmit starts from this."""
    asked_is_inferred: Mapped[bool] = mapped_column(default=False)
    """True for a row from ledger 0001, which stored only `content`."""
    content: Mapped[Submission]
    """With its id and the platform's defaults, pinned at admission. What depends on the repo is only in `plan`."""
    plan: Mapped[Plan | None]
    """Its commits and pod sizes, pinned at preflight."""
    warnings: Mapped[tuple[Finding, ...]] = mapped_column(default=())

    status: Mapped[Status]
    failure: Mapped[Failure | None]
    failure_code: Mapped[Code | None]
    stress: Mapped[Stress | None]
    spec_uris: Mapped[tuple[str, ...]] = mapped_column(default=())
    submitted_by: Mapped[str | None]
    """The Airflow user who triggered its first run. None for a row from before ledger 0004."""

    attached: Mapped[bool] = mapped_column(default=False)
    """It wants its service to run. The last to leave ends it."""
    on_trial: Mapped[bool] = mapped_column(default=True)
    """It has yet to pass the gate, and until then asks for one replica."""
    replicas: Mapped[Replicas | None]
    """None before preflight, and where an old ledger did not store them."""
    scale_run: Mapped[int | None] = mapped_column(ForeignKey(RunRow.id))
    """The run that last scaled it."""
    reserved_gpus: Mapped[int] = mapped_column(default=0)
    """What it counts for in the quotas while it is live: the GPUs of its most replicas."""

    current_run: Mapped[int] = mapped_column(ForeignKey(RunRow.id))
    """The only run that may change it, and only in this attempt."""
    attempt: Mapped[int] = mapped_column(default=0)
    deploy_run: Mapped[int] = mapped_column(ForeignKey(RunRow.id))
    """The run that last deployed it. Only this run can be cleared to retry it."""
    withdrawn: Mapped[bool] = mapped_column(default=False)
    """True after a requested teardown or deactivation. Clearing the old run must not redeploy it."""
    was_inactive: Mapped[bool] = mapped_column(default=False)
    closing: Mapped[Closing | None]
    builds_expire_at: Mapped[datetime | None]

    created_at: Mapped[datetime] = mapped_column(default=now)
    updated_at: Mapped[datetime] = mapped_column(default=now, onupdate=now)
    deployed_at: Mapped[datetime | None]

    @property
    def served(self) -> Submission:
        return self.plan.submission if self.plan else self.content

    @property
    def should_serve(self) -> bool:
        """It is deployed, and has not been asked to end."""
        return self.status is Status.DEPLOYED and self.closing is None

    @property
    def shared_service(self) -> str | None:
        return self.service_name if self.service.pool else None

    @property
    def present_service(self) -> ServiceRow | None:
        """None if its service is running only for others."""
        return self.service if self.attached or not self.service.pool else None

    @hybrid_property
    def may_sleep(self) -> bool:
        return self.status is Status.DEPLOYED and self.replicas is not None and self.replicas.min == 0

    @may_sleep.inplace.expression
    @classmethod
    def _may_sleep(cls) -> ColumnElement[bool]:
        least = type_coerce(cls.replicas, JSON)["min"].as_integer()
        return and_(cls.status == Status.DEPLOYED, least.is_not_distinct_from(0))

    @property
    def is_serving(self) -> bool:
        """It should serve, and was ready when last seen."""
        return self.should_serve and (self.service.health is None or self.service.health.ready)


class HistoryRow(Base):
    __tablename__ = "slipway_history"

    id: Mapped[int] = mapped_column(primary_key=True)
    submission_id: Mapped[str] = mapped_column(ForeignKey(SubmissionRow.id), index=True)
    status: Mapped[Status]
    at: Mapped[datetime] = mapped_column(default=now)
    by: Mapped[str]


class BuildRow(Base):
    __tablename__ = "slipway_builds"
    __table_args__ = (
        Index(
            "slipway_builds_live",
            *("recipe_digest", "repo", "kind"),
            unique=True,
            postgresql_where=text("state IN ('building', 'complete')"),
        ),
    )

    id: Mapped[str] = mapped_column(primary_key=True)
    kind: Mapped[Kind]
    repo: Mapped[str]
    commit: Mapped[str]
    profile: Mapped[Profile]
    format_version: Mapped[int]
    recipe_digest: Mapped[str]
    uri: Mapped[str] = mapped_column(unique=True)
    state: Mapped[BuildState] = mapped_column(index=True)
    manifest: Mapped[Manifest | None]
    etags: Mapped[dict[str, str] | None]
    """Of its objects when it was complete, by name. None for a build from ledger 0001 or 0002."""
    holder: Mapped[str | None]
    """The submission that holds the lease to build it, or that must delete it."""
    holder_attempt: Mapped[int | None]
    updated_at: Mapped[datetime] = mapped_column(default=now, onupdate=now)


class ClaimRow(Base):
    __tablename__ = "slipway_claims"

    submission_id: Mapped[str] = mapped_column(ForeignKey(SubmissionRow.id), primary_key=True)
    kind: Mapped[Kind] = mapped_column(primary_key=True)
    build_id: Mapped[str] = mapped_column(ForeignKey(BuildRow.id), index=True)
    reused: Mapped[bool]


class WebhookRow(Base):
    """A webhook that has not been delivered yet."""

    __tablename__ = "slipway_webhooks"

    number: Mapped[int] = mapped_column(primary_key=True)
    id: Mapped[str] = mapped_column(unique=True)
    submission_id: Mapped[str | None]
    run_id: Mapped[str | None]
    body: Mapped[str]
    failures: Mapped[int] = mapped_column(default=0)


class EndpointRow(Base):
    """A deleted endpoint keeps its row, so that an older request cannot bring it back."""

    __tablename__ = "slipway_endpoints"

    name: Mapped[str] = mapped_column(primary_key=True)
    submission_id: Mapped[str | None] = mapped_column(ForeignKey(SubmissionRow.id), index=True)
    """The target with the most weight, or a canary's incumbent. None once it is deleted."""
    is_open: Mapped[bool] = mapped_column(default=False)
    created_at: Mapped[datetime] = mapped_column(default=now)
    """When it was last made anew. A key for an earlier endpoint of this name does not open it."""
    previous: Mapped[str | None] = mapped_column(ForeignKey(SubmissionRow.id))
    run: Mapped[int] = mapped_column(ForeignKey(RunRow.id))
    """The run that last changed it."""
    generation: Mapped[int] = mapped_column(default=0)
    """Goes up when it is made or deleted."""
    applied_generation: Mapped[int] = mapped_column(default=0)
    """The last that its Service was seen to have."""
    url: Mapped[str | None]


class TargetRow(Base):
    """A submission that gets a share of an endpoint's traffic."""

    __tablename__ = "slipway_targets"

    name: Mapped[str] = mapped_column(ForeignKey(EndpointRow.name), primary_key=True)
    submission_id: Mapped[str] = mapped_column(ForeignKey(SubmissionRow.id), primary_key=True, index=True)
    weight: Mapped[int]


class CanaryRow(Base):
    __tablename__ = "slipway_canaries"
    __table_args__ = (
        Index("slipway_canaries_running", "name", unique=True, postgresql_where=text("state = 'running'")),
    )

    run: Mapped[int] = mapped_column(ForeignKey(RunRow.id), primary_key=True)
    name: Mapped[str] = mapped_column(ForeignKey(EndpointRow.name), index=True)
    candidate: Mapped[str] = mapped_column(ForeignKey(SubmissionRow.id))
    incumbent: Mapped[str] = mapped_column(ForeignKey(SubmissionRow.id))
    state: Mapped[CanaryState]
    weight: Mapped[int]
    weight_since: Mapped[datetime] = mapped_column(default=now)
    started_at: Mapped[datetime] = mapped_column(default=now)
    deadline: Mapped[datetime]
    reason: Mapped[str | None]


class CanaryCountRow(Base):
    """One side's requests in one second, at one of the gateway's processes."""

    __tablename__ = "slipway_canary_counts"

    canary: Mapped[int] = mapped_column(primary_key=True)
    at: Mapped[datetime] = mapped_column(primary_key=True)
    process: Mapped[str] = mapped_column(primary_key=True)
    is_candidate: Mapped[bool] = mapped_column(primary_key=True)
    requests: Mapped[int]
    failed: Mapped[int]
    empty: Mapped[int]
    cut_off: Mapped[int]
    latencies: Mapped[dict[int, int]]


class EndpointChangeRow(Base):
    __tablename__ = "slipway_endpoint_changes"
    __table_args__ = (Index("slipway_endpoint_changes_by_name", "name", "id"),)

    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(ForeignKey(EndpointRow.name))
    action: Mapped[EndpointAction]
    submission_id: Mapped[str | None] = mapped_column(ForeignKey(SubmissionRow.id), index=True)
    run: Mapped[int] = mapped_column(ForeignKey(RunRow.id))
    at: Mapped[datetime] = mapped_column(default=now)


class PodRow(Base):
    """A pod that held GPUs. It has one row however often it is seen, so nothing is counted twice."""

    __tablename__ = "slipway_pods"

    uid: Mapped[str] = mapped_column(primary_key=True)
    submission_id: Mapped[str] = mapped_column(index=True)
    """As in its label: a shared service's name, if `is_shared`."""
    is_shared: Mapped[bool] = mapped_column(default=False)
    developer_uid: Mapped[str | None]
    role: Mapped[str]
    gpus: Mapped[int]
    started_at: Mapped[datetime]
    seen_at: Mapped[datetime]
    ended_at: Mapped[datetime | None] = mapped_column(index=True)


class ShareRow(Base):
    """A submission's part of a shared service's GPU time, for as long as its members stayed the same."""

    __tablename__ = "slipway_shares"

    id: Mapped[int] = mapped_column(primary_key=True)
    service_name: Mapped[str] = mapped_column(ForeignKey(ServiceRow.name), index=True)
    submission_id: Mapped[str] = mapped_column(ForeignKey(SubmissionRow.id), index=True)
    developer_uid: Mapped[str | None]
    share: Mapped[float]
    began_at: Mapped[datetime]
    ended_at: Mapped[datetime | None]


class SecretRow(Base):
    """The installation's one secret, from which its services' tokens are derived."""

    __tablename__ = "slipway_secret"

    value: Mapped[str] = mapped_column(primary_key=True)


class KeyRow(Base):
    __tablename__ = "slipway_keys"
    __table_args__ = (
        Index("slipway_keys_live", "owner", "name", unique=True, postgresql_where=text("revoked_at IS NULL")),
    )

    id: Mapped[int] = mapped_column(primary_key=True)
    owner: Mapped[str]
    name: Mapped[str]
    digest: Mapped[str] = mapped_column(unique=True)
    models: Mapped[tuple[str, ...] | None]
    requests_per_minute: Mapped[int | None]
    tokens_per_minute: Mapped[int | None]
    created_at: Mapped[datetime] = mapped_column(default=now)
    expires_at: Mapped[datetime | None]
    revoked_at: Mapped[datetime | None]


class TokenRow(Base):
    """One day's totals at one of the gateway's processes."""

    __tablename__ = "slipway_tokens"

    day: Mapped[date] = mapped_column(primary_key=True)
    process: Mapped[str] = mapped_column(primary_key=True)
    key_id: Mapped[int] = mapped_column(primary_key=True)
    """0 without a key."""
    model: Mapped[str] = mapped_column(primary_key=True)
    requests: Mapped[int]
    input_tokens: Mapped[int]
    output_tokens: Mapped[int]


class ThumbRow(Base):
    """One answer's rating, kept for as long as it can be replaced."""

    __tablename__ = "slipway_thumbs"

    id: Mapped[str] = mapped_column(primary_key=True)
    submission_id: Mapped[str]
    endpoint: Mapped[str]
    """Empty if the submission was called by its id."""
    canary: Mapped[int | None] = mapped_column(index=True)
    is_up: Mapped[bool]
    at: Mapped[datetime] = mapped_column(index=True)


class ThumbTotalRow(Base):
    __tablename__ = "slipway_thumb_totals"

    submission_id: Mapped[str] = mapped_column(primary_key=True)
    endpoint: Mapped[str] = mapped_column(primary_key=True)
    up: Mapped[int]
    down: Mapped[int]


class ArenaRow(Base):
    __tablename__ = "slipway_arenas"

    name: Mapped[str] = mapped_column(primary_key=True)
    owner: Mapped[str]
    rules: Mapped[Rules]
    created_at: Mapped[datetime] = mapped_column(default=now)
    promotion: Mapped[str | None]
    """What became of its latest winner."""


class EntrantRow(Base):
    """A member of an arena."""

    __tablename__ = "slipway_entrants"

    submission_id: Mapped[str] = mapped_column(ForeignKey(SubmissionRow.id), primary_key=True)
    submission: Mapped[SubmissionRow] = relationship()
    arena: Mapped[str] = mapped_column(ForeignKey(ArenaRow.name), index=True)
    points: Mapped[float]
    error: Mapped[float]
    """Its rating when the arena was last judged, by which pairs are drawn."""
    retired_at: Mapped[datetime | None]
    why_retired: Mapped[str | None]
    lost_to: Mapped[str | None]
    is_shown_worse: Mapped[bool | None]
    canary_run_id: Mapped[str | None] = mapped_column(unique=True)
    """Of the one canary that it gets as a winner. That run acts for the arena's owner."""

    @property
    def is_battling(self) -> bool:
        return self.retired_at is None and self.submission.should_serve


class BattleRow(Base):
    """Kept for as long as it can get a vote. It holds no text."""

    __tablename__ = "slipway_battles"

    id: Mapped[str] = mapped_column(primary_key=True)
    arena: Mapped[str]
    a: Mapped[str]
    b: Mapped[str]
    voter: Mapped[str]
    at: Mapped[datetime] = mapped_column(default=now, index=True)
    has_vote: Mapped[bool] = mapped_column(default=False)


class RecordRow(Base):
    """The totals of two members' battles. `a` sorts first."""

    __tablename__ = "slipway_records"

    arena: Mapped[str] = mapped_column(primary_key=True)
    a: Mapped[str] = mapped_column(primary_key=True)
    b: Mapped[str] = mapped_column(primary_key=True)
    a_won: Mapped[int]
    b_won: Mapped[int]
    tied: Mapped[int]
