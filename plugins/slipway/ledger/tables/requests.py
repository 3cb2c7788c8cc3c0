"""The record of the gateway's requests. It has no text, only where any that was kept is stored."""

from datetime import datetime

from sqlalchemy import Index, text
from sqlalchemy.orm import Mapped, mapped_column

from slipway.ledger.tables.base import Base, now


class RequestRow(Base):
    __tablename__ = "slipway_requests"
    __table_args__ = (
        Index("slipway_requests_by_endpoint", "endpoint", "at"),
        Index("slipway_requests_by_owner", "owner", "at"),
        Index("slipway_requests_failed", "at", postgresql_where=text("status >= 400")),
    )

    number: Mapped[int] = mapped_column(primary_key=True)
    id: Mapped[str] = mapped_column(unique=True)
    answer_id: Mapped[str | None] = mapped_column(index=True)
    at: Mapped[datetime] = mapped_column(index=True)
    owner: Mapped[str | None]
    """Of what was called."""
    key_id: Mapped[int | None]
    endpoint: Mapped[str | None]
    submission_id: Mapped[str | None]
    status: Mapped[int]
    first_byte_s: Mapped[float | None]
    seconds: Mapped[float]
    input_tokens: Mapped[int]
    output_tokens: Mapped[int]


class RequestMinuteRow(Base):
    """One minute's totals, so that an endpoint's plots need not read its requests."""

    __tablename__ = "slipway_request_minutes"

    endpoint: Mapped[str] = mapped_column(primary_key=True)
    minute: Mapped[datetime] = mapped_column(primary_key=True)
    submission_id: Mapped[str] = mapped_column(primary_key=True)
    """Empty for requests that reached none."""
    requests: Mapped[int]
    failed: Mapped[int]
    first_byte_s: Mapped[float]
    """The sum, over those that did not fail."""


class TextRow(Base):
    __tablename__ = "slipway_texts"

    request_id: Mapped[str] = mapped_column(primary_key=True)
    endpoint: Mapped[str] = mapped_column(index=True)
    uri: Mapped[str]
    kept_at: Mapped[datetime] = mapped_column(default=now)
    expires_at: Mapped[datetime] = mapped_column(index=True)
