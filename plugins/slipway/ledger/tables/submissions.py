"""The tables of submissions, and of the services and builds that they share."""

from datetime import datetime

from sqlalchemy import (
    JSON,
    ColumnElement,
    ForeignKey,
    Index,
    and_,
    text,
    type_coerce,
)
from sqlalchemy.dialects.postgresql import JSONB
from sqlalchemy.ext.hybrid import hybrid_property
from sqlalchemy.orm import Mapped, mapped_column, relationship

from slipway.core.errors import Code, Failure
from slipway.core.findings import Finding
from slipway.evaluation.stress import Stress
from slipway.ledger.tables.base import SEARCHED, Base, BuildState, Closing, Document, now, search_index
from slipway.ledger.tables.runs import RunRow
from slipway.planning.plan import Plan
from slipway.planning.pool import Pool
from slipway.serving.service import Health, Replicas
from slipway.storage.formats import Manifest
from slipway.submission.model import Kind, Profile, Submission
from slipway.submission.status import Status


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
        search_index("slipway_submissions_by_text", SEARCHED),
        Index("slipway_submissions_by_label", "labels", postgresql_using="gin"),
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
    labels: Mapped[dict[str, str]] = mapped_column(JSONB, server_default="{}")
    asked: Mapped[Submission] = mapped_column(Document(Submission, only_given=True))
    """As it was submitted, without the platform's defaults. A resubmit starts from this."""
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

    owner: Mapped[str | None] = mapped_column(index=True)
    """A user or a team. Without one, only admins may change it."""
    attached: Mapped[bool] = mapped_column(default=False)
    """It wants its service to run. The last to leave ends it."""
    on_trial: Mapped[bool] = mapped_column(default=True)
    """It has yet to pass the gate, and until then asks for one replica."""
    replicas: Mapped[Replicas | None]
    """None until they are reserved."""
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

    @hybrid_property
    def should_serve(self) -> bool:
        """It is deployed, and has not been asked to end."""
        return self.status is Status.DEPLOYED and self.closing is None

    @should_serve.inplace.expression
    @classmethod
    def _should_serve(cls) -> ColumnElement[bool]:
        return and_(cls.status == Status.DEPLOYED, cls.closing.is_(None))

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
    etags: Mapped[dict[str, str]] = mapped_column(default=dict)
    """Of its objects when it was complete, by name."""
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
