"""The tables of teams, GPU time, keys and token counts."""

from datetime import date, datetime

from sqlalchemy import (
    ForeignKey,
    Index,
    text,
)
from sqlalchemy.orm import Mapped, mapped_column

from slipway.ledger.tables.base import Base, now
from slipway.ledger.tables.submissions import ServiceRow, SubmissionRow


class TeamMemberRow(Base):
    __tablename__ = "slipway_team_members"

    team: Mapped[str] = mapped_column(primary_key=True)
    user_name: Mapped[str] = mapped_column(primary_key=True, index=True)


class PodRow(Base):
    """A pod that held GPUs. It has one row however often it is seen, so nothing is counted twice."""

    __tablename__ = "slipway_pods"
    __table_args__ = (Index("slipway_pods_unbilled", "submission_id", postgresql_where=text("NOT is_billed")),)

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
    billed_until: Mapped[datetime | None]
    """Its time before this is in the table of charges."""
    is_billed: Mapped[bool] = mapped_column(default=False)
    """It has ended, and all of its time is there."""


class StayRow(Base):
    """A submission's time on a shared service, for as long as its payer and its replicas stayed the same."""

    __tablename__ = "slipway_stays"
    __table_args__ = (
        Index("slipway_stays_by_service", "service_name", "ended_at"),
        Index("slipway_stays_by_member", "submission_id", "service_name"),
    )

    id: Mapped[int] = mapped_column(primary_key=True)
    service_name: Mapped[str] = mapped_column(ForeignKey(ServiceRow.name))
    submission_id: Mapped[str] = mapped_column(ForeignKey(SubmissionRow.id))
    developer_uid: Mapped[str | None]
    min_replicas: Mapped[int]
    max_replicas: Mapped[int]
    began_at: Mapped[datetime]
    ended_at: Mapped[datetime | None]


class CallRow(Base):
    """A minute in which a submission had a request open. It is kept until that time has been billed."""

    __tablename__ = "slipway_calls"

    submission_id: Mapped[str] = mapped_column(primary_key=True)
    minute: Mapped[datetime] = mapped_column(primary_key=True)
    first_at: Mapped[datetime]
    last_at: Mapped[datetime] = mapped_column(index=True)


class ChargeRow(Base):
    """A day's GPU seconds. Reports add these up, so that they need not read past pods."""

    __tablename__ = "slipway_charges"

    submission_id: Mapped[str] = mapped_column(primary_key=True)
    day: Mapped[date] = mapped_column(primary_key=True, index=True)
    developer_uid: Mapped[str] = mapped_column(primary_key=True)
    """Empty if it has none."""
    role: Mapped[str] = mapped_column(primary_key=True)
    seconds: Mapped[float]
    unshared_seconds: Mapped[float]
    """What it would have paid for the same pods by itself."""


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
    last_used_at: Mapped[datetime | None]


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
