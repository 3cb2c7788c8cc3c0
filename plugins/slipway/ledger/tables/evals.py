"""The tables of suites, of what each submission replied to them, and of the verdicts."""

from datetime import datetime

from sqlalchemy import ForeignKey, Index
from sqlalchemy.orm import Mapped, mapped_column, relationship

from slipway.evaluation.suites.results import Evaluation
from slipway.ledger.tables.base import Base
from slipway.ledger.tables.runs import RunRow
from slipway.ledger.tables.submissions import SubmissionRow


class SuiteRow(Base):
    """A name stays its owner's after the suite is removed, since submissions may still name it."""

    __tablename__ = "slipway_suites"

    name: Mapped[str] = mapped_column(primary_key=True)
    owner: Mapped[str]


class SuiteVersionRow(Base):
    __tablename__ = "slipway_suite_versions"

    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(ForeignKey(SuiteRow.name), index=True)
    suite: Mapped[SuiteRow] = relationship(lazy="joined", innerjoin=True)
    digest: Mapped[str]
    cases: Mapped[int]
    judge: Mapped[str | None]
    uri: Mapped[str]
    added_at: Mapped[datetime | None]
    """None until its cases are in S3. The latest is the one that counts."""
    expires_at: Mapped[datetime | None]
    """From then on it is not used, and the sweeper deletes it."""


class ReplyRow(Base):
    """How one submission did on one case."""

    __tablename__ = "slipway_suite_replies"

    version: Mapped[int] = mapped_column(ForeignKey(SuiteVersionRow.id, ondelete="CASCADE"), primary_key=True)
    submission_id: Mapped[str] = mapped_column(primary_key=True)
    number: Mapped[int] = mapped_column(primary_key=True)
    marks: Mapped[str]
    """A character for each round."""
    question: Mapped[str]
    expected: Mapped[str]
    right_reply: Mapped[str | None]
    wrong_reply: Mapped[str | None]
    """The first of each kind."""


class EvaluationRow(Base):
    """It holds no text of a case or a reply, and outlasts its suite."""

    __tablename__ = "slipway_evaluations"
    __table_args__ = (Index("slipway_evaluations_by_submission", "submission_id", "id"),)

    id: Mapped[int] = mapped_column(primary_key=True)
    run: Mapped[int] = mapped_column(ForeignKey(RunRow.id), index=True)
    submission_id: Mapped[str] = mapped_column(ForeignKey(SubmissionRow.id))
    suite: Mapped[str]
    version: Mapped[int]
    result: Mapped[Evaluation]
