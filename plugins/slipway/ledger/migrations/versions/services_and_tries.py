"""Gives services a table of their own, and keeps the verdict of each try of a run."""

from datetime import datetime
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"

_TIME = sa.DateTime(timezone=True)
_BATCH = 500


def upgrade() -> None:
    _add_services()
    _add_tries()
    op.alter_column("slipway_submissions", "owner", new_column_name="current_run")


def _add_services() -> None:
    op.create_table(
        "slipway_services",
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("attempt", sa.BigInteger),
        sa.Column("on_trial", sa.Boolean, nullable=False),
        sa.Column("replicas", sa.JSON),
        sa.Column("scale_run", sa.BigInteger, sa.ForeignKey("slipway_runs.id")),
        sa.Column("reserved_gpus", sa.BigInteger, nullable=False),
        sa.Column("seen_at", _TIME),
        sa.Column("url", sa.Text),
        sa.Column("health", sa.JSON),
        sa.Column("health_alerted", sa.Boolean, nullable=False),
        sa.Column("ready_replicas", sa.BigInteger),
    )
    op.create_index("slipway_services_running", "slipway_services", ["name"], postgresql_where="attempt IS NOT NULL")
    # A pending submission has a service once its run has begun `deploy`.
    op.execute(
        """INSERT INTO slipway_services SELECT
            service_name,
            CASE WHEN closing IS NULL AND (status = 'deployed' OR (status = 'pending' AND deploy_run IN
                (SELECT run FROM slipway_stages WHERE name = 'deploy'))) THEN attempt END,
            status != 'deployed', replicas, scale_run, reserved_gpus, NULL, service_url, health, health_alerted
        FROM slipway_submissions"""
    )
    for name in ("replicas", "scale_run", "reserved_gpus", "service_url", "health", "health_alerted"):
        op.drop_column("slipway_submissions", name)
    op.drop_constraint("slipway_submissions_service_name_key", "slipway_submissions")
    op.create_index("ix_slipway_submissions_service_name", "slipway_submissions", ["service_name"])
    op.create_foreign_key(None, "slipway_submissions", "slipway_services", ["service_name"], ["name"])


def _add_tries() -> None:
    tries = op.create_table(
        "slipway_tries",
        sa.Column("run", sa.BigInteger, sa.ForeignKey("slipway_runs.id"), primary_key=True),
        sa.Column("number", sa.BigInteger, primary_key=True),
        sa.Column("submission_id", sa.Text, index=True),
        sa.Column("attempt", sa.BigInteger, nullable=False),
        sa.Column("failure", sa.JSON(none_as_null=True)),
        sa.Column("report", sa.JSON, nullable=False),
        sa.Column("ended_at", _TIME, nullable=False),
    )
    # The JSON is read here, since Postgres's own operators refuse some text that a document may hold.
    redeployed = sa.text(
        f"""SELECT id, submission_id, attempt, failure, last_report FROM slipway_runs
        WHERE last_report IS NOT NULL AND id > :last ORDER BY id LIMIT {_BATCH}"""
    )
    db, last = op.get_bind(), 0
    while runs := db.execute(redeployed, {"last": last}).all():
        db.execute(tries.insert(), list(map(_only_try, runs)))
        last = runs[-1].id
    op.drop_column("slipway_runs", "last_report")


def _only_try(run: sa.Row[Any]) -> dict[str, Any]:
    report = run.last_report
    identity = {"run": run.id, "number": 1, "submission_id": run.submission_id, "attempt": run.attempt}
    ended_at = datetime.fromisoformat(report["history"][-1]["at"])
    return identity | {"failure": run.failure or report["failure"], "report": report, "ended_at": ended_at}
