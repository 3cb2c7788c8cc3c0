"""The tables of pushes, and of the files that they share."""

from datetime import datetime

from sqlalchemy.orm import Mapped, mapped_column

from slipway.ledger.tables.base import Base, now


class PushRow(Base):
    __tablename__ = "slipway_pushes"

    uri: Mapped[str] = mapped_column(primary_key=True)
    owner: Mapped[str] = mapped_column(index=True)
    name: Mapped[str]
    digest: Mapped[str]
    size: Mapped[int]
    files: Mapped[dict[str, str]]
    """By name, the `uri` of each."""
    is_complete: Mapped[bool] = mapped_column(default=False)
    is_deleting: Mapped[bool] = mapped_column(default=False)
    created_at: Mapped[datetime] = mapped_column(default=now)
    needed_at: Mapped[datetime] = mapped_column(default=now)
    """When it was last pushed, or a sweep last saw a submission that needs it."""


class PushedFileRow(Base):
    """It counts against its owner's limit from before its first part until it is gone from S3."""

    __tablename__ = "slipway_pushed_files"

    uri: Mapped[str] = mapped_column(primary_key=True)
    owner: Mapped[str] = mapped_column(index=True)
    digest: Mapped[str]
    size: Mapped[int]
    upload_id: Mapped[str | None]
    is_complete: Mapped[bool] = mapped_column(default=False)
    is_deleting: Mapped[bool] = mapped_column(default=False)
