"""From here on, a stored submission leaves out what it left to the model. No table changes.

Earlier versions stored some of their own defaults as if they had been asked for. A resubmit would take them for
choices, so they are removed from what was asked. What was pinned stays as it is.
"""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"

_BATCH = 500
_DEFAULTS = {
    "temperature": 1,
    "top_p": 1,
    "min_p": 0,
    "top_k": 40,
    "stopping_words": ["\n"],
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "repetition_penalty": 1,
    "max_input_tokens": 1024,
    "max_output_tokens": 64,
    "best_of": 8,
}


def upgrade() -> None:
    table = sa.table("slipway_submissions", sa.column("number"), sa.column("asked", sa.JSON))
    update = table.update().where(table.c.number == sa.bindparam("row")).values(asked=sa.bindparam("chosen"))
    select = sa.select(table.c.number, table.c.asked).order_by(table.c.number).limit(_BATCH)
    db, last = op.get_bind(), 0
    while rows := db.execute(select.where(table.c.number > last)).all():
        db.execute(update, [{"row": number, "chosen": _only_choices(asked)} for number, asked in rows])
        last = rows[-1].number


def _only_choices(asked: dict[str, Any]) -> dict[str, Any]:
    """A resubmit wrote every parameter out, and the form always sent the stop words."""
    params = asked.get("generation_params", {})
    filled_in = (
        list(_DEFAULTS) if params.keys() == _DEFAULTS.keys() else [] if "formatter" in asked else ["stopping_words"]
    )
    chosen = {name: value for name, value in params.items() if not (name in filled_in and value == _DEFAULTS[name])}
    return asked | {"generation_params": chosen}
