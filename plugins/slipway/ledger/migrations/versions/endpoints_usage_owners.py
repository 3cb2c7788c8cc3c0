"""Stores endpoints, pods' lifetimes, replicas, who triggered each run, and what the list of runs filters by."""

from collections.abc import Iterator, Sequence
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"

_TIME = sa.DateTime(timezone=True)
_ENUM = sa.String(32)
_BATCH = 500


def upgrade() -> None:
    _change_runs()
    _change_submissions()
    _add_endpoints()
    op.create_table(
        "slipway_pods",
        sa.Column("uid", sa.Text, primary_key=True),
        _submission("submission_id", nullable=False, index=True),
        sa.Column("developer_uid", sa.Text),
        sa.Column("role", sa.Text, nullable=False),
        sa.Column("gpus", sa.BigInteger, nullable=False),
        sa.Column("started_at", _TIME, nullable=False),
        sa.Column("seen_at", _TIME, nullable=False),
        sa.Column("ended_at", _TIME, index=True),
    )


def _change_runs() -> None:
    for name in ("user_name", "cancels", "failure_field", "model_repo", "model_name", "developer_uid"):
        op.add_column("slipway_runs", sa.Column(name, sa.Text))
    for name in ("status", "failure_code"):
        op.add_column("slipway_runs", sa.Column(name, _ENUM))
    op.execute(
        """UPDATE slipway_runs AS run SET
            status = submission.status, failure_code = submission.failure_code, model_repo = submission.model_repo,
            model_name = submission.model_name, developer_uid = submission.developer_uid
        FROM slipway_submissions AS submission
        WHERE run.dag_id = 'deploy_submission' AND submission.id = run.submission_id"""
    )
    others = """SELECT id, status, failure_code, failure, last_report FROM slipway_runs
        WHERE dag_id = 'deploy_submission' AND (status IS NULL OR failure IS NOT NULL OR last_report IS NOT NULL)"""
    update = sa.text("UPDATE slipway_runs SET status = :status, failure_code = :code WHERE id = :id")
    for rows in _batches(others, "id"):
        op.get_bind().execute(update, list(map(_ending, rows)))
    searched = ["run_id", "submission_id", "model_repo", "model_name", "developer_uid"]
    trigrams = dict.fromkeys(searched, "gin_trgm_ops")
    op.create_index("slipway_runs_by_text", "slipway_runs", searched, postgresql_using="gin", postgresql_ops=trigrams)
    for name, column in (("status", "status"), ("developer", "developer_uid"), ("failure", "failure_code")):
        op.create_index(f"slipway_runs_by_{name}", "slipway_runs", [column, "id"])
    _partial_index("slipway_runs", "cancelling", "cancels", "cancels IS NOT NULL")
    _partial_index("slipway_runs", "failed", "id", "failure_code IS NOT NULL")
    _partial_index("slipway_runs", "not_failed", "id", "failure_code IS NULL AND status IS NOT NULL")


def _ending(run: sa.Row[Any]) -> dict[str, Any]:
    """Of a run that was refused or taken over, or whose submission has since been redeployed."""
    report = run.last_report or {"status": run.status, "failure": run.failure_code and {"code": run.failure_code}}
    failure = run.failure or report["failure"]
    status = report["status"] or ("failed" if failure else "pending")
    return {"id": run.id, "status": status, "code": failure and failure["code"]}


def _change_submissions() -> None:
    op.add_column("slipway_submissions", sa.Column("submitted_by", sa.Text))
    op.add_column("slipway_submissions", sa.Column("replicas", sa.JSON))
    op.add_column("slipway_submissions", sa.Column("scale_run", sa.BigInteger, sa.ForeignKey("slipway_runs.id")))
    op.add_column("slipway_submissions", sa.Column("reserved_gpus", sa.BigInteger, nullable=False, server_default="0"))
    _partial_index("slipway_submissions", "failed", "number", "failure_code IS NOT NULL")
    _partial_index("slipway_submissions", "not_failed", "number", "failure_code IS NULL")
    # Their replicas were not stored, so each counts as one.
    live = "SELECT number, plan FROM slipway_submissions WHERE status IN ('pending', 'deployed') AND plan IS NOT NULL"
    update = sa.text("UPDATE slipway_submissions SET reserved_gpus = :gpus WHERE number = :number")
    for rows in _batches(live, "number"):
        sizes = {row.number: row.plan.get("service_size") or {} for row in rows}
        op.get_bind().execute(update, [{"number": key, "gpus": size.get("gpus") or 1} for key, size in sizes.items()])


def _add_endpoints() -> None:
    op.create_table(
        "slipway_endpoints",
        sa.Column("name", sa.Text, primary_key=True),
        _submission("submission_id", index=True),
        sa.Column("attempt", sa.BigInteger, nullable=False),
        _submission("previous"),
        sa.Column("run", sa.BigInteger, sa.ForeignKey("slipway_runs.id"), nullable=False),
        sa.Column("generation", sa.BigInteger, nullable=False),
        sa.Column("applied_generation", sa.BigInteger, nullable=False),
        sa.Column("url", sa.Text),
    )
    op.create_table(
        "slipway_endpoint_changes",
        sa.Column("id", sa.BigInteger, primary_key=True),
        sa.Column("name", sa.Text, sa.ForeignKey("slipway_endpoints.name"), nullable=False),
        sa.Column("action", _ENUM, nullable=False),
        _submission("submission_id", index=True),
        sa.Column("run", sa.BigInteger, sa.ForeignKey("slipway_runs.id"), nullable=False),
        sa.Column("at", _TIME, nullable=False),
    )
    op.create_index("slipway_endpoint_changes_by_name", "slipway_endpoint_changes", ["name", "id"])


def _submission(name: str, **options: Any) -> sa.Column[str]:
    return sa.Column(name, sa.Text, sa.ForeignKey("slipway_submissions.id"), **options)


def _partial_index(table: str, name: str, column: str, condition: str) -> None:
    op.create_index(f"{table}_{name}", table, [column], postgresql_where=sa.text(condition))


def _batches(query: str, key: str) -> Iterator[Sequence[sa.Row[Any]]]:
    """The JSON is read here, since Postgres's own operators refuse some text that a document may hold."""
    page, last = sa.text(f"{query} AND {key} > :last ORDER BY {key} LIMIT {_BATCH}"), 0
    while rows := op.get_bind().execute(page, {"last": last}).all():
        yield rows
        last = rows[-1][0]
