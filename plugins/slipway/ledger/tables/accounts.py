"""The tables of GPU time, keys and token counts."""

from datetime import date, datetime

from sqlalchemy import (
    ForeignKey,
    Index,
    text,
)
from sqlalchemy.orm import Mapped, mapped_column

from slipway.ledger.tables.base import Base, now
from slipway.ledger.tables.submissions import ServiceRow, SubmissionRow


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
