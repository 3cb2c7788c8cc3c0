"""The tables of endpoints, their canaries, thumbs, and what the gateway is told."""

from datetime import datetime

from sqlalchemy import (
    ForeignKey,
    Index,
    text,
)
from sqlalchemy.orm import Mapped, mapped_column

from slipway.ledger.tables.base import Base, Document, now
from slipway.ledger.tables.runs import RunRow
from slipway.ledger.tables.submissions import SubmissionRow
from slipway.serving.canary import CanaryState, Traffic
from slipway.serving.endpoints import EndpointAction
from slipway.serving.gateway_config import GatewayConfig
from slipway.serving.kept_text import TextRule
from slipway.submission.model import EvalRule


class EndpointRow(Base):
    """A deleted endpoint keeps its row, so that an older request cannot bring it back."""

    __tablename__ = "slipway_endpoints"

    name: Mapped[str] = mapped_column(primary_key=True)
    submission_id: Mapped[str | None] = mapped_column(ForeignKey(SubmissionRow.id), index=True)
    """The target with the most weight, or a canary's incumbent. None once it is deleted."""
    owner: Mapped[str | None]
    """That of the submission that it was made for. Only a transfer changes it."""
    is_open: Mapped[bool] = mapped_column(default=False)
    evals: Mapped[tuple[EvalRule, ...]] = mapped_column(default=())
    text: Mapped[TextRule | None] = mapped_column(Document(TextRule))
    access_run: Mapped[int | None] = mapped_column(ForeignKey(RunRow.id))
    """The run that last opened or closed it."""
    created_at: Mapped[datetime] = mapped_column(default=now)
    """When it was last made anew. A key for an earlier endpoint of this name does not open it."""
    previous: Mapped[str | None] = mapped_column(ForeignKey(SubmissionRow.id))
    run: Mapped[int] = mapped_column(ForeignKey(RunRow.id))
    """The run that last changed where it points."""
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
    traffic: Mapped[Traffic | None]
    """Its conversations' totals. A sweep stores them once it has ended, and deletes the conversations."""


class ConversationRow(Base):
    """How one conversation or user fared in one step of a canary. Its columns are those of `Observation`."""

    __tablename__ = "slipway_canary_conversations"

    canary: Mapped[int] = mapped_column(primary_key=True)
    conversation: Mapped[int] = mapped_column(primary_key=True)
    weight: Mapped[int] = mapped_column(primary_key=True)
    is_candidate: Mapped[bool]
    at: Mapped[datetime]
    requests: Mapped[int]
    answered: Mapped[bool]
    failed: Mapped[bool]
    unanswered: Mapped[bool]
    empty: Mapped[bool]
    cut_off: Mapped[bool]
    first_byte_s: Mapped[float]
    whole_s: Mapped[float]
    token_s: Mapped[float]


class EndpointChangeRow(Base):
    __tablename__ = "slipway_endpoint_changes"
    __table_args__ = (Index("slipway_endpoint_changes_by_name", "name", "id"),)

    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(ForeignKey(EndpointRow.name))
    action: Mapped[EndpointAction]
    submission_id: Mapped[str | None] = mapped_column(ForeignKey(SubmissionRow.id), index=True)
    weights: Mapped[dict[str, int] | None] = mapped_column(Document(dict[str, int]))
    """Of a split."""
    evals: Mapped[tuple[str, ...]] = mapped_column(default=())
    """The suites that were required or dropped, or that a move skipped."""
    run: Mapped[int] = mapped_column(ForeignKey(RunRow.id))
    at: Mapped[datetime] = mapped_column(default=now)


class SecretRow(Base):
    """The installation's one secret, from which its services' tokens are derived."""

    __tablename__ = "slipway_secret"

    value: Mapped[str] = mapped_column(primary_key=True)


class GatewayConfigRow(Base):
    """The one row of Airflow's settings that the gateway follows."""

    __tablename__ = "slipway_gateway_config"

    id: Mapped[int] = mapped_column(primary_key=True)
    config: Mapped[GatewayConfig]


class ThumbRow(Base):
    """One answer's rating, kept for as long as its request."""

    __tablename__ = "slipway_thumbs"

    id: Mapped[str] = mapped_column(primary_key=True)
    submission_id: Mapped[str]
    endpoint: Mapped[str]
    """Empty if the submission was called by its id."""
    canary: Mapped[int | None] = mapped_column(index=True)
    conversation: Mapped[int | None]
    weight: Mapped[int | None]
    """In that canary, as in its table of conversations."""
    is_up: Mapped[bool]
    at: Mapped[datetime] = mapped_column(index=True)
    comment: Mapped[str | None]
    disliked_at: Mapped[datetime | None] = mapped_column(index=True)
    """The pod that holds the answer's text learns of it from this."""


class ThumbTotalRow(Base):
    __tablename__ = "slipway_thumb_totals"

    submission_id: Mapped[str] = mapped_column(primary_key=True)
    endpoint: Mapped[str] = mapped_column(primary_key=True)
    up: Mapped[int]
    down: Mapped[int]
