"""Adds thumbs, arenas and their battles."""

from functools import partial

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"

_key, _required = partial(sa.Column, primary_key=True), partial(sa.Column, nullable=False)
_TIME = sa.DateTime(timezone=True)


def upgrade() -> None:
    op.create_table(
        "slipway_thumbs",
        _key("id", sa.Text),
        *(_required(name, sa.Text) for name in ("submission_id", "endpoint")),
        sa.Column("canary", sa.BigInteger, index=True),
        _required("is_up", sa.Boolean),
        _required("at", _TIME, index=True),
    )
    op.create_table(
        "slipway_thumb_totals",
        *(_key(name, sa.Text) for name in ("submission_id", "endpoint")),
        *(_required(name, sa.BigInteger) for name in ("up", "down")),
    )
    op.create_table(
        "slipway_arenas",
        _key("name", sa.Text),
        _required("owner", sa.Text),
        _required("rules", sa.JSON),
        _required("created_at", _TIME),
        sa.Column("promotion", sa.Text),
    )
    op.create_table(
        "slipway_entrants",
        _key("submission_id", sa.Text, sa.ForeignKey("slipway_submissions.id")),
        _required("arena", sa.Text, sa.ForeignKey("slipway_arenas.name"), index=True),
        *(_required(name, sa.Double) for name in ("points", "error")),
        sa.Column("retired_at", _TIME),
        *(sa.Column(name, sa.Text) for name in ("why_retired", "lost_to")),
        sa.Column("is_shown_worse", sa.Boolean),
        sa.Column("canary_run_id", sa.Text, unique=True),
    )
    op.create_table(
        "slipway_battles",
        _key("id", sa.Text),
        *(_required(name, sa.Text) for name in ("arena", "a", "b", "voter")),
        _required("at", _TIME, index=True),
        _required("has_vote", sa.Boolean),
    )
    op.create_table(
        "slipway_records",
        *(_key(name, sa.Text) for name in ("arena", "a", "b")),
        *(_required(name, sa.BigInteger) for name in ("a_won", "b_won", "tied")),
    )
