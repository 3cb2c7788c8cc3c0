"""Adds pushes, labels, the record of requests, thumbs' comments and kept text."""

from functools import partial

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects.postgresql import JSONB

revision = "0013"
down_revision = "0012"

_key, _required = partial(sa.Column, primary_key=True), partial(sa.Column, nullable=False)
_TIME = sa.DateTime(timezone=True)


def upgrade() -> None:
    op.add_column("slipway_submissions", _required("labels", JSONB, server_default="{}"))
    op.create_index("slipway_submissions_by_label", "slipway_submissions", ["labels"], postgresql_using="gin")
    op.add_column("slipway_endpoints", sa.Column("text", sa.JSON))
    op.add_column("slipway_thumbs", sa.Column("comment", sa.Text))
    op.add_column("slipway_thumbs", sa.Column("disliked_at", _TIME, index=True))
    for table, own in {
        "slipway_pushes": (
            _required("name", sa.Text),
            _required("files", sa.JSON),
            *(_required(name, _TIME) for name in ("created_at", "needed_at")),
        ),
        "slipway_pushed_files": (sa.Column("upload_id", sa.Text),),
    }.items():
        op.create_table(
            table,
            _key("uri", sa.Text),
            _required("owner", sa.Text, index=True),
            _required("digest", sa.Text),
            _required("size", sa.BigInteger),
            *(_required(name, sa.Boolean) for name in ("is_complete", "is_deleting")),
            *own,
        )
    op.create_table(
        "slipway_requests",
        _key("number", sa.BigInteger),
        _required("id", sa.Text, unique=True),
        sa.Column("answer_id", sa.Text, index=True),
        _required("at", _TIME, index=True),
        *(sa.Column(name, sa.Text) for name in ("owner", "endpoint", "submission_id")),
        sa.Column("key_id", sa.BigInteger),
        *(_required(name, sa.BigInteger) for name in ("status", "input_tokens", "output_tokens")),
        sa.Column("first_byte_s", sa.Double),
        _required("seconds", sa.Double),
        sa.Index("slipway_requests_by_endpoint", "endpoint", "at"),
        sa.Index("slipway_requests_by_owner", "owner", "at"),
        sa.Index("slipway_requests_failed", "at", postgresql_where=sa.text("status >= 400")),
    )
    op.create_table(
        "slipway_request_minutes",
        _key("endpoint", sa.Text),
        _key("minute", _TIME),
        _key("submission_id", sa.Text),
        *(_required(name, sa.BigInteger) for name in ("requests", "failed")),
        _required("first_byte_s", sa.Double),
    )
    op.create_table(
        "slipway_texts",
        _key("request_id", sa.Text),
        _required("endpoint", sa.Text, index=True),
        _required("uri", sa.Text),
        _required("kept_at", _TIME),
        _required("expires_at", _TIME, index=True),
    )
