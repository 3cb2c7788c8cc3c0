"""Fills in what earlier ledgers left out, so that no code needs to know which release wrote a row."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0011"
down_revision = "0010"

_BATCH = 500
_PYGMALION = {
    "memory_template": "{bot_name}'s Persona: {memory}\n####\n",
    "prompt_template": "{prompt}\n<START>\n",
    "bot_template": "{bot_name}: {message}\n",
    "user_template": "{user_name}: {message}\n",
    "response_template": "{bot_name}:",
    "truncate_by_message": False,
}


def upgrade() -> None:
    op.add_column("slipway_endpoint_changes", sa.Column("weights", sa.JSON))
    op.execute("UPDATE slipway_builds SET etags = '{}' WHERE etags IS NULL OR etags::text = 'null'")
    op.alter_column("slipway_builds", "etags", nullable=False)
    documents = (sa.column(name, sa.JSON(none_as_null=True)) for name in ("asked", "plan", "warnings"))
    table = sa.table("slipway_submissions", sa.column("number"), sa.column("asked_is_inferred"), *documents)
    db, last = op.get_bind(), 0
    while rows := db.execute(sa.select(table).where(table.c.number > last).order_by("number").limit(_BATCH)).all():
        for last, is_inferred, asked, plan, warnings in rows:
            completed = {
                "asked": _without_default_formatter(asked) if is_inferred else asked,
                "plan": plan and _with_restricted_repos(plan),
                "warnings": list(map(_renamed, warnings)),
            }
            if completed != {"asked": asked, "plan": plan, "warnings": warnings}:
                db.execute(table.update().where(table.c.number == last).values(completed))
    op.drop_column("slipway_submissions", "asked_is_inferred")


def _without_default_formatter(asked: dict[str, Any]) -> dict[str, Any]:
    """Ledger 0001 stored its default formatter as if it had been asked for."""
    return {name: value for name, value in asked.items() if (name, value) != ("formatter", _PYGMALION)}


def _with_restricted_repos(plan: dict[str, Any]) -> dict[str, Any]:
    """Where it is not known which repos were private, all are taken to be."""
    if plan.get("restricted_repos") is not None:
        return plan
    repos = {build.get(name) for build in plan["builds"] for name in ("repo", "base_repo")}
    return plan | {"restricted_repos": sorted(filter(None, repos))}


def _renamed(warning: dict[str, Any]) -> dict[str, Any]:
    return warning | {"code": "replicas_not_ready"} if warning["code"] == "service_missing" else warning
