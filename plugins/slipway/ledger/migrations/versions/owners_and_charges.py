"""Gives everything an explicit owner, and replaces the histories that grew without end by their totals."""

import math
from collections import Counter, defaultdict
from datetime import timedelta
from functools import partial
from typing import Any

import sqlalchemy as sa
from alembic import op
from pydantic_core import to_json

revision = "0010"
down_revision = "0009"

_key, _required = partial(sa.Column, primary_key=True), partial(sa.Column, nullable=False)
_TIME = sa.DateTime(timezone=True)


def upgrade() -> None:
    _add_owners()
    _add_applies()
    _store_charges()
    _store_canary_totals()
    op.create_table("slipway_gateway_config", _key("id", sa.BigInteger), _required("config", sa.JSON))
    op.add_column("slipway_arenas", sa.Column("endpoint_set_at", _TIME))
    _add_filled("slipway_arenas", "rated_votes", sa.BigInteger(), "0")


def _add_filled(table: str, name: str, kind: sa.types.TypeEngine[Any], value: str) -> None:
    op.add_column(table, _required(name, kind, server_default=value))
    op.alter_column(table, name, server_default=None)


def _add_owners() -> None:
    op.create_table("slipway_team_members", _key("team", sa.Text), _key("user_name", sa.Text, index=True))
    op.add_column("slipway_submissions", sa.Column("owner", sa.Text, index=True))
    op.execute("UPDATE slipway_submissions SET owner = submitted_by")
    op.add_column("slipway_endpoints", sa.Column("owner", sa.Text))
    op.add_column("slipway_endpoints", sa.Column("access_run", sa.BigInteger, sa.ForeignKey("slipway_runs.id")))
    # An endpoint went with whatever it pointed to. It goes back to the first submitter that it had since it was made.
    op.execute("""
        UPDATE slipway_endpoints AS endpoint SET owner = (
            SELECT target.submitted_by FROM slipway_endpoint_changes AS change
            JOIN slipway_submissions AS target ON target.id = change.submission_id
            WHERE change.name = endpoint.name AND target.submitted_by IS NOT NULL AND change.id > (
                SELECT coalesce(max(id), 0) FROM slipway_endpoint_changes
                WHERE name = endpoint.name AND action = 'delete'
            ) ORDER BY change.id LIMIT 1)
    """)
    op.add_column("slipway_keys", sa.Column("last_used_at", _TIME))
    op.execute("""
        UPDATE slipway_keys SET last_used_at = greatest(created_at, used.day::timestamp AT TIME ZONE 'UTC')
        FROM (SELECT key_id, max(day) AS day FROM slipway_tokens GROUP BY key_id) AS used WHERE used.key_id = id
    """)


def _add_applies() -> None:
    op.create_table(
        "slipway_applies",
        _key("id", sa.BigInteger),
        _required("user_name", sa.Text),
        _required("requested_at", _TIME, index=True),
        _required("scope", sa.JSON),
    )
    op.add_column("slipway_runs", sa.Column("apply", sa.BigInteger, sa.ForeignKey("slipway_applies.id")))
    _add_filled("slipway_runs", "for_arena", sa.Boolean(), "false")
    op.execute("UPDATE slipway_runs SET for_arena = true WHERE run_id IN (SELECT canary_run_id FROM slipway_entrants)")


def _store_charges() -> None:
    """All time so far is charged by the rule that held then: a shared service in equal parts."""
    op.create_table(
        "slipway_charges",
        _key("submission_id", sa.Text),
        _key("day", sa.Date, index=True),
        *(_key(name, sa.Text) for name in ("developer_uid", "role")),
        *(_required(name, sa.Double) for name in ("seconds", "unshared_seconds")),
    )
    op.add_column("slipway_pods", sa.Column("billed_until", _TIME))
    _add_filled("slipway_pods", "is_billed", sa.Boolean(), "false")
    op.execute("UPDATE slipway_pods SET billed_until = coalesce(ended_at, seen_at), is_billed = ended_at IS NOT NULL")
    op.create_index(
        "slipway_pods_unbilled", "slipway_pods", ["submission_id"], postgresql_where=sa.text("NOT is_billed")
    )
    op.execute("""
        WITH billed (submission_id, developer_uid, role, gpus, share, began, ended) AS (
            SELECT submission_id, developer_uid, role, gpus, 1.0, started_at, billed_until
            FROM slipway_pods WHERE NOT is_shared
            UNION ALL
            SELECT part.submission_id, part.developer_uid, role, gpus, share,
                greatest(started_at, began_at), least(billed_until, part.ended_at)
            FROM slipway_shares AS part JOIN slipway_pods AS pod ON pod.submission_id = part.service_name
        ), days AS (
            SELECT billed.*, day::date, gpus * extract(epoch FROM
                least(timezone('UTC', ended), day + interval '1 day') - greatest(timezone('UTC', began), day)) AS whole
            FROM billed,
                generate_series(date_trunc('day', timezone('UTC', began)), timezone('UTC', ended), '1 day') AS day
            WHERE began < ended
        )
        INSERT INTO slipway_charges
        SELECT submission_id, day, coalesce(developer_uid, ''), role, sum(whole * share), sum(whole)
        FROM days WHERE whole > 0 GROUP BY 1, 2, 3, 4
    """)
    op.create_table(
        "slipway_calls",
        _key("submission_id", sa.Text),
        _key("minute", _TIME),
        _required("first_at", _TIME),
        _required("last_at", _TIME, index=True),
    )
    op.create_table(
        "slipway_stays",
        _key("id", sa.BigInteger),
        _required("service_name", sa.Text, sa.ForeignKey("slipway_services.name")),
        _required("submission_id", sa.Text, sa.ForeignKey("slipway_submissions.id")),
        sa.Column("developer_uid", sa.Text),
        *(_required(name, sa.BigInteger) for name in ("min_replicas", "max_replicas")),
        _required("began_at", _TIME),
        sa.Column("ended_at", _TIME),
        sa.Index("slipway_stays_by_member", "submission_id", "service_name"),
        sa.Index("slipway_stays_by_service", "service_name", "ended_at"),
    )
    op.execute("""
        INSERT INTO slipway_stays (service_name, submission_id, developer_uid, min_replicas, max_replicas, began_at)
        SELECT part.service_name, submission_id, part.developer_uid,
            coalesce((replicas ->> 'min')::int, 1), coalesce((replicas ->> 'max')::int, 1), began_at
        FROM slipway_shares AS part JOIN slipway_submissions AS member ON member.id = submission_id
        WHERE ended_at IS NULL
    """)
    op.drop_table("slipway_shares")


def _store_canary_totals() -> None:
    """Requests were counted, so each stands as one conversation."""
    op.add_column("slipway_canaries", sa.Column("traffic", sa.JSON))
    db = op.get_bind()
    counted = sa.text("""
        SELECT at, is_candidate, requests, failed, empty, cut_off, 0 AS rated, 0 AS disliked, latencies
        FROM slipway_canary_counts WHERE canary = :run
        UNION ALL
        SELECT date_trunc('second', at), submission_id = :candidate, 0, 0, 0, 0, 1, (NOT is_up)::int, '{}'::json
        FROM slipway_thumbs WHERE canary = :run ORDER BY at
    """)
    ended = sa.text("SELECT run, candidate, weight_since FROM slipway_canaries WHERE state != 'running'")
    for run, candidate, at in db.execute(ended).all():
        rows, stretches = db.execute(counted, {"run": run, "candidate": candidate}).all(), defaultdict(list)
        for row in rows:
            length = max((rows[-1].at - rows[0].at) / 39, timedelta(seconds=1))
            stretches[rows[0].at + (row.at - rows[0].at) // length * length].append(row)
        traffic = {"totals": _sides(at, rows), "points": [_sides(*each) for each in stretches.items()]}
        store = sa.text("UPDATE slipway_canaries SET traffic = CAST(:traffic AS json) WHERE run = :run")
        db.execute(store, {"run": run, "traffic": to_json(traffic).decode()})
    op.drop_table("slipway_canary_counts")
    op.execute("UPDATE slipway_thumbs SET canary = NULL")
    for name in ("conversation", "weight"):
        op.add_column("slipway_thumbs", sa.Column(name, sa.BigInteger))
    op.create_table(
        "slipway_canary_conversations",
        *(_key(name, sa.BigInteger) for name in ("canary", "conversation", "weight")),
        _required("at", _TIME),
        _required("requests", sa.BigInteger),
        *(
            _required(name, sa.Boolean)
            for name in ("is_candidate", "answered", "failed", "unanswered", "empty", "cut_off")
        ),
        *(_required(name, sa.Double) for name in ("first_byte_s", "whole_s", "token_s")),
    )


def _sides(at: object, rows: Any) -> dict[str, object]:
    def side(is_candidate: bool) -> dict[str, object]:
        own = [row for row in rows if row.is_candidate == is_candidate]
        names = ("requests", "failed", "empty", "cut_off", "rated", "disliked")
        totals = {name: sum(getattr(row, name) for row in own) for name in names}
        buckets = Counter[int]()  # Four to each doubling, from a millisecond.
        for row in own:
            buckets.update({int(bucket): count for bucket, count in row.latencies.items()})
        middle = sorted(buckets.elements())[math.ceil(buckets.total() / 2) - 1] if buckets else None
        return totals | {
            "conversations": totals["requests"],
            "median_s": None if middle is None else 0.001 * 2 ** (middle / 4),
        }

    return {"at": at, "candidate": side(True), "incumbent": side(False)}
