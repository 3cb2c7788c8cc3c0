"""Lets submissions share a service. What each asks of its service moves to its own row."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"

_MOVED = ("on_trial", "replicas", "scale_run", "reserved_gpus")


def upgrade() -> None:
    for column in (
        sa.Column("attached", sa.Boolean),
        sa.Column("on_trial", sa.Boolean),
        sa.Column("replicas", sa.JSON),
        sa.Column("scale_run", sa.BigInteger, sa.ForeignKey("slipway_runs.id")),
        sa.Column("reserved_gpus", sa.BigInteger),
    ):
        op.add_column("slipway_submissions", column)
    copied = ", ".join(f"{name} = service.{name}" for name in _MOVED)
    op.execute(
        f"UPDATE slipway_submissions SET attached = service.attempt IS NOT NULL, {copied} "
        "FROM slipway_services AS service WHERE service.name = service_name"
    )
    for name in ("attached", "on_trial", "reserved_gpus"):
        op.alter_column("slipway_submissions", name, nullable=False)
    for name in _MOVED:
        op.drop_column("slipway_services", name)
    op.add_column("slipway_services", sa.Column("pool", sa.JSON))
    op.add_column("slipway_services", sa.Column("wake_s", sa.Double))
    _add_shares()


def _add_shares() -> None:
    op.drop_constraint("slipway_pods_submission_id_fkey", "slipway_pods")
    op.add_column("slipway_pods", sa.Column("is_shared", sa.Boolean, nullable=False, server_default=sa.false()))
    op.alter_column("slipway_pods", "is_shared", server_default=None)
    op.create_table(
        "slipway_shares",
        sa.Column("id", sa.BigInteger, primary_key=True),
        sa.Column("service_name", sa.Text, sa.ForeignKey("slipway_services.name"), nullable=False, index=True),
        sa.Column("submission_id", sa.Text, sa.ForeignKey("slipway_submissions.id"), nullable=False, index=True),
        sa.Column("developer_uid", sa.Text),
        sa.Column("share", sa.Double, nullable=False),
        sa.Column("began_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("ended_at", sa.DateTime(timezone=True)),
    )
