"""The tables of runs, their tries and stages, and the webhooks that they owe."""

from datetime import UTC, datetime

from sqlalchemy import (
    ForeignKey,
    Index,
    text,
)
from sqlalchemy.orm import Mapped, mapped_column

from slipway.core.errors import Code, Failure
from slipway.core.findings import Finding
from slipway.ledger.tables.base import SEARCHED, Base, now, search_index
from slipway.reports.applied import Scope
from slipway.reports.report import Report
from slipway.submission.status import Status

SEARCHED_IN_RUNS = ("run_id", "submission_id", *SEARCHED[1:])


class ApplyRow(Base):
    """One `slipway apply`. Its runs count as requested when it began."""

    __tablename__ = "slipway_applies"

    id: Mapped[int] = mapped_column(primary_key=True)
    user_name: Mapped[str]
    requested_at: Mapped[datetime] = mapped_column(index=True)
    scope: Mapped[Scope]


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
        search_index("slipway_runs_by_text", SEARCHED_IN_RUNS),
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
    apply: Mapped[int | None] = mapped_column(ForeignKey(ApplyRow.id))
    for_arena: Mapped[bool] = mapped_column(default=False)
    """It is a winner's canary, and acts for the arena's owner."""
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

    @property
    def request(self) -> str:
        """As a message names it."""
        whose = f"{self.user_name}'s" if self.user_name else "an automatic"
        return f"{whose} request of {self.requested_at.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"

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


class WebhookRow(Base):
    """A webhook that has not been delivered yet."""

    __tablename__ = "slipway_webhooks"

    number: Mapped[int] = mapped_column(primary_key=True)
    id: Mapped[str] = mapped_column(unique=True)
    submission_id: Mapped[str | None]
    run_id: Mapped[str | None]
    body: Mapped[str]
    failures: Mapped[int] = mapped_column(default=0)
