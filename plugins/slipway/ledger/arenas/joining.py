"""Makes arenas, sets their rules, and lets submissions join."""

import shlex

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from slipway.accounts.rights import may_manage
from slipway.arenas.arena import MAX_MEMBERS, Rules
from slipway.arenas.ratings import Rating
from slipway.core.errors import Code, SlipwayError
from slipway.core.findings import Finding
from slipway.core.refusals import NotAllowedError
from slipway.ledger.database import Ledger
from slipway.ledger.serving.endpoints import require_may_move
from slipway.ledger.tables import ArenaRow, EntrantRow, SubmissionRow
from slipway.settings import Settings


def set_rules(ledger: Ledger, name: str, rules: Rules, user: str, settings: Settings) -> None:
    """Those that were not given stay as they are. A new name makes an arena."""
    with ledger.writing() as db:
        arena = _find_or_make(db, name, user)
        if not may_manage(user, arena.owner, settings):
            raise NotAllowedError(f"The arena {name} belongs to {arena.owner}.", "Ask them, or choose another name.")
        if rules.endpoint:
            require_may_move(db, rules.endpoint, arena.owner, settings)
        arena.rules = arena.rules.model_copy(update=rules.model_dump(exclude_unset=True))


def require_may_join(db: Session, name: str, user: str | None, settings: Settings) -> None:
    """A new name makes an arena, which belongs to that user."""
    if user is None:
        raise NotAllowedError("A run without a user cannot join an arena.", "Trigger it as a user.", field="arena")
    arena = _find_or_make(db, name, user)
    if not (may_manage(user, arena.owner, settings) or user in arena.rules.guests):
        guests = " ".join(
            f"--guest {shlex.quote(each)}" for each in (*arena.rules.guests, user)
        )  # They replace the list.
        remedy = f"Ask them to run `slipway arena {name} {guests}`, or choose another name."
        raise NotAllowedError(f"The arena {name} belongs to {arena.owner}.", remedy, field="arena")
    if db.scalars(select(func.count()).select_from(EntrantRow).filter_by(arena=name)).one() >= MAX_MEMBERS:
        message = f"The arena {name} has had {MAX_MEMBERS} members, which is the limit."
        raise SlipwayError(Code.INVALID_SUBMISSION, message, "Begin another arena.", field="arena")


def follow_deployment(db: Session, row: SubmissionRow, settings: Settings) -> None:
    """Call it in the transaction that publishes the submission. One that was retired stays so."""
    if not (name := row.content.arena) or db.get(EntrantRow, row.id) is not None:
        return
    try:
        require_may_join(db, name, row.submitted_by, settings)
        db.add(EntrantRow(submission_id=row.id, arena=name, **Rating()._asdict()))
    except SlipwayError as error:
        warning = Finding(code="not_joined", field="arena", message=f"It did not join {name}. {error.message}")
        row.warnings = tuple(dict.fromkeys((*row.warnings, warning)))


def _find_or_make(db: Session, name: str, user: str) -> ArenaRow:
    if not (arena := db.get(ArenaRow, name)):
        db.add(arena := ArenaRow(name=name, owner=user, rules=Rules()))
        db.flush()
    return arena
