"""Adds what the gateway needs. Endpoints that exist stay open, since their callers have no keys."""

import secrets
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"

_TIME = sa.DateTime(timezone=True)


def upgrade() -> None:
    op.bulk_insert(op.create_table("slipway_secret", _key("value", sa.Text)), [{"value": secrets.token_hex(32)}])
    _add_targets()
    _add_canaries()
    _add_keys()


def _key(name: str, kind: Any, *more: Any, **options: Any) -> sa.Column[Any]:
    return sa.Column(name, kind, *more, primary_key=True, **options)


def _required(kind: Any, *names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=False) for name in names]


def _add_targets() -> None:
    op.create_table(
        "slipway_targets",
        _key("name", sa.Text, sa.ForeignKey("slipway_endpoints.name")),
        _key("submission_id", sa.Text, sa.ForeignKey("slipway_submissions.id"), index=True),
        *_required(sa.BigInteger, "weight"),
    )
    op.execute(
        "INSERT INTO slipway_targets SELECT name, submission_id, 100 FROM slipway_endpoints "
        "WHERE submission_id IS NOT NULL"
    )
    op.drop_column("slipway_endpoints", "attempt")
    for name, kind, value in (("is_open", sa.Boolean(), sa.true()), ("created_at", _TIME, sa.func.now())):
        op.add_column("slipway_endpoints", sa.Column(name, kind, nullable=False, server_default=value))
        op.alter_column("slipway_endpoints", name, server_default=None)


def _add_canaries() -> None:
    op.create_table(
        "slipway_canaries",
        _key("run", sa.BigInteger, sa.ForeignKey("slipway_runs.id")),
        sa.Column("name", sa.Text, sa.ForeignKey("slipway_endpoints.name"), nullable=False, index=True),
        *(
            sa.Column(side, sa.Text, sa.ForeignKey("slipway_submissions.id"), nullable=False)
            for side in ("candidate", "incumbent")
        ),
        *_required(sa.String(32), "state"),
        *_required(sa.BigInteger, "weight"),
        *_required(_TIME, "weight_since", "started_at", "deadline"),
        sa.Column("reason", sa.Text),
    )
    op.create_index(
        "slipway_canaries_running", "slipway_canaries", ["name"], unique=True, postgresql_where="state = 'running'"
    )
    op.create_table(
        "slipway_canary_counts",
        _key("canary", sa.BigInteger),
        _key("at", _TIME),
        _key("process", sa.Text),
        _key("is_candidate", sa.Boolean),
        *_required(sa.BigInteger, "requests", "failed", "empty", "cut_off"),
        *_required(sa.JSON, "latencies"),
    )


def _add_keys() -> None:
    op.create_table(
        "slipway_keys",
        _key("id", sa.BigInteger),
        *_required(sa.Text, "owner", "name"),
        sa.Column("digest", sa.Text, nullable=False, unique=True),
        sa.Column("models", sa.JSON),
        *(sa.Column(name, sa.BigInteger) for name in ("requests_per_minute", "tokens_per_minute")),
        *_required(_TIME, "created_at"),
        *(sa.Column(name, _TIME) for name in ("expires_at", "revoked_at")),
    )
    op.create_index(
        "slipway_keys_live", "slipway_keys", ["owner", "name"], unique=True, postgresql_where="revoked_at IS NULL"
    )
    op.create_table(
        "slipway_tokens",
        _key("day", sa.Date),
        _key("process", sa.Text),
        _key("key_id", sa.BigInteger),
        _key("model", sa.Text),
        *_required(sa.BigInteger, "requests", "input_tokens", "output_tokens"),
    )
