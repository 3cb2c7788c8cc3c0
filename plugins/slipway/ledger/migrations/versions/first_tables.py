"""Runs, stages, submissions, history, builds and claims."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

_TIME = sa.DateTime(timezone=True)
_WORD = sa.String(32)


def _columns(kind: Any, required: str = "", optional: str = "") -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=name in optional.split()) for name in f"{required} {optional}".split()]


def upgrade() -> None:
    op.create_table(
        "slipway_runs",
        sa.Column("id", sa.BigInteger, primary_key=True),
        *_columns(sa.Text, "dag_id run_id fingerprint", "submission_id"),
        *_columns(sa.BigInteger, "attempt"),
        *_columns(sa.JSON, "warnings", "failure last_report"),
        *_columns(_TIME, "created_at"),
        sa.Index("slipway_runs_by_name", "run_id", "dag_id", "fingerprint", unique=True),
        sa.Index(
            "slipway_runs_refused", "id", postgresql_where=sa.text("submission_id IS NULL AND failure IS NOT NULL")
        ),
    )
    op.create_table(
        "slipway_stages",
        sa.Column("run", sa.BigInteger, sa.ForeignKey("slipway_runs.id"), primary_key=True),
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("map_index", sa.BigInteger, primary_key=True),
        *_columns(_TIME, "started_at", "ended_at"),
    )
    op.create_table(
        "slipway_submissions",
        sa.Column("number", sa.BigInteger, primary_key=True),
        sa.Column("id", sa.Text, nullable=False, unique=True),
        sa.Column("service_name", sa.Text, nullable=False, unique=True),
        sa.Column("owner", sa.BigInteger, sa.ForeignKey("slipway_runs.id"), nullable=False),
        sa.Column("deploy_run", sa.BigInteger, sa.ForeignKey("slipway_runs.id"), nullable=False),
        *_columns(sa.Text, "repo_slug model_repo model_name", "developer_uid service_url"),
        *_columns(sa.BigInteger, "version attempt"),
        *_columns(_WORD, "status", "failure_code closing"),
        *_columns(sa.Boolean, "withdrawn was_inactive"),
        *_columns(sa.JSON, "content warnings spec_uris", "plan failure stress"),
        *_columns(_TIME, "created_at updated_at", "deployed_at builds_expire_at"),
        sa.Index("slipway_submissions_by_status", "status", "number"),
        sa.Index("slipway_submissions_by_developer", "developer_uid", "number"),
        sa.Index("slipway_submissions_by_failure", "failure_code", "number"),
        sa.Index("slipway_submissions_by_repo", "repo_slug", "version"),
    )
    op.execute("CREATE EXTENSION IF NOT EXISTS pg_trgm")
    op.execute(
        "CREATE INDEX slipway_submissions_by_text ON slipway_submissions USING gin "
        "(id gin_trgm_ops, model_repo gin_trgm_ops, model_name gin_trgm_ops, developer_uid gin_trgm_ops)"
    )
    op.create_table(
        "slipway_history",
        sa.Column("id", sa.BigInteger, primary_key=True),
        sa.Column("submission_id", sa.Text, sa.ForeignKey("slipway_submissions.id"), nullable=False, index=True),
        *_columns(_WORD, "status"),
        *_columns(_TIME, "at"),
        *_columns(sa.Text, "by"),
    )
    op.create_table(
        "slipway_builds",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("uri", sa.Text, nullable=False, unique=True),
        sa.Column("state", _WORD, nullable=False, index=True),
        *_columns(sa.Text, "kind repo commit", "holder"),
        *_columns(_WORD, "profile"),
        *_columns(sa.BigInteger, "format_version", "holder_attempt"),
        *_columns(sa.JSON, optional="manifest"),
        *_columns(_TIME, "updated_at"),
        sa.Index(
            "slipway_builds_live",
            *("repo", "commit", "profile", "format_version", "kind"),
            unique=True,
            postgresql_where=sa.text("state IN ('building', 'complete')"),
        ),
    )
    op.create_table(
        "slipway_claims",
        sa.Column("submission_id", sa.Text, sa.ForeignKey("slipway_submissions.id"), primary_key=True),
        sa.Column("kind", sa.Text, primary_key=True),
        sa.Column("build_id", sa.Text, sa.ForeignKey("slipway_builds.id"), nullable=False, index=True),
        *_columns(sa.Boolean, "reused"),
    )
