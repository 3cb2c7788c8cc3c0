"""The tables of arenas, their members and their votes."""

from datetime import datetime

from sqlalchemy import (
    ForeignKey,
)
from sqlalchemy.orm import Mapped, mapped_column, relationship

from slipway.arenas.arena import Rules
from slipway.ledger.tables.base import Base, now
from slipway.ledger.tables.submissions import SubmissionRow


class ArenaRow(Base):
    __tablename__ = "slipway_arenas"

    name: Mapped[str] = mapped_column(primary_key=True)
    owner: Mapped[str]
    rules: Mapped[Rules]
    created_at: Mapped[datetime] = mapped_column(default=now)
    endpoint_set_at: Mapped[datetime | None]
    rated_votes: Mapped[int] = mapped_column(default=0)
    """How many votes its members' stored ratings were fitted from."""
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
