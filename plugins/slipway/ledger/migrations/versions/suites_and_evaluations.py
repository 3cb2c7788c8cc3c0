"""Adds suites, replies to them and verdicts, and the suites that an endpoint requires."""

from functools import partial

import sqlalchemy as sa
from alembic import op

revision = "0012"
down_revision = "0011"

_key, _required = partial(sa.Column, primary_key=True), partial(sa.Column, nullable=False)


def upgrade() -> None:
    for table in ("slipway_endpoints", "slipway_endpoint_changes"):
        op.add_column(table, _required("evals", sa.JSON, server_default="[]"))
        op.alter_column(table, "evals", server_default=None)
    op.create_table("slipway_suites", _key("name", sa.Text), _required("owner", sa.Text))
    op.create_table(
        "slipway_suite_versions",
        _key("id", sa.BigInteger),
        _required("name", sa.Text, sa.ForeignKey("slipway_suites.name"), index=True),
        *(_required(name, sa.Text) for name in ("digest", "uri")),
        _required("cases", sa.BigInteger),
        sa.Column("judge", sa.Text),
        *(sa.Column(name, sa.DateTime(timezone=True)) for name in ("added_at", "expires_at")),
    )
    op.create_table(
        "slipway_suite_replies",
        _key("version", sa.BigInteger, sa.ForeignKey("slipway_suite_versions.id", ondelete="CASCADE")),
        _key("submission_id", sa.Text),
        _key("number", sa.BigInteger),
        *(_required(name, sa.Text) for name in ("marks", "question", "expected")),
        *(sa.Column(name, sa.Text) for name in ("right_reply", "wrong_reply")),
    )
    op.create_table(
        "slipway_evaluations",
        _key("id", sa.BigInteger),
        _required("run", sa.BigInteger, sa.ForeignKey("slipway_runs.id"), index=True),
        _required("submission_id", sa.Text, sa.ForeignKey("slipway_submissions.id")),
        _required("suite", sa.Text),
        _required("version", sa.BigInteger),
        _required("result", sa.JSON),
        sa.Index("slipway_evaluations_by_submission", "submission_id", "id"),
    )
