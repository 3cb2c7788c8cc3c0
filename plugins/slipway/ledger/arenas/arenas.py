"""Makes and deletes arenas, sets their rules, and lets submissions join."""

import shlex

from sqlalchemy import delete, func, select
from sqlalchemy.orm import Session

from slipway.accounts.rights import Rights
from slipway.arenas.arena import MAX_MEMBERS, Rules
from slipway.arenas.ratings import Rating, fit, retirements
from slipway.core.errors import Code, RefusalError, SlipwayError
from slipway.core.findings import Finding
from slipway.ledger.accounts.teams import rights_of
from slipway.ledger.arenas.arena_queries import entrants_of, records_of, require_arena
from slipway.ledger.database import Ledger
from slipway.ledger.serving.targets import require_may_use
from slipway.ledger.tables import ArenaRow, BattleRow, EntrantRow, RecordRow, SubmissionRow, now
from slipway.settings import Settings


def set_rules(ledger: Ledger, name: str, rules: Rules, user: str, settings: Settings, *, retire: bool = False) -> None:
    """Those that were not given stay as they are. A new name makes an arena.

    Rules that would retire a member on the votes that it has already are refused, unless `retire` is set.
    """
    with ledger.writing() as db:
        arena = find_or_make_arena(db, name, user)
        rights_of(db, user, settings).require_may_manage(f"The arena {name}", arena.owner)
        changed = arena.rules.model_copy(update=rules.model_dump(exclude_unset=True))
        if changed.endpoint and changed.endpoint != arena.rules.endpoint:
            require_may_use(db, changed.endpoint, rights_of(db, arena.owner, settings), arena.owner)
            arena.endpoint_set_at = now()
        if not retire and (losers := _retired_by(db, arena, changed)):
            message = f"These rules would retire {', '.join(losers)} for good, at the next judging."
            raise RefusalError(409, message, "Confirm that, or choose higher numbers.")
        arena.rules = changed


def delete_arena(ledger: Ledger, name: str, user: str, settings: Settings) -> None:
    """With its votes. Its members stay as they are."""
    with ledger.writing() as db:
        arena = require_arena(db, name)
        rights_of(db, user, settings).require_may_manage(f"The arena {name}", arena.owner)
        for table in (BattleRow, RecordRow, EntrantRow):
            db.execute(delete(table).filter_by(arena=name))
        db.delete(arena)


def _retired_by(db: Session, arena: ArenaRow, rules: Rules) -> list[str]:
    """Those that the present rules would spare."""
    if rules.min_battles >= arena.rules.min_battles and rules.max_battles >= arena.rules.max_battles:
        return []
    entrants, records = entrants_of(db, arena.name), records_of(db, arena.name)
    ratings = fit([each.submission_id for each in entrants], records)
    battling = [each.submission_id for each in entrants if each.is_battling]
    before, after = (
        {each.member for each in retirements(battling, ratings, records, by)} for by in (arena.rules, rules)
    )
    return sorted(after - before)


def require_may_join(db: Session, name: str, rights: Rights) -> None:
    """Any user may have a name that is new."""
    if (user := rights.user) is None:
        raise RefusalError(403, "A run without a user cannot join an arena.", "Trigger it as a user.", field="arena")
    if not (arena := db.get(ArenaRow, name)):
        return
    if not (rights.may_manage(arena.owner) or user in arena.rules.guests):
        guests = " ".join(
            f"--guest {shlex.quote(each)}" for each in (*arena.rules.guests, user)
        )  # They replace the list.
        remedy = f"Ask them to run `slipway arena {name} {guests}`, or choose another name."
        raise RefusalError(403, f"The arena {name} belongs to {arena.owner}.", remedy, field="arena")
    if db.scalars(select(func.count()).select_from(EntrantRow).filter_by(arena=name)).one() >= MAX_MEMBERS:
        message = f"The arena {name} has had {MAX_MEMBERS} members, which is the limit."
        raise SlipwayError(Code.INVALID_SUBMISSION, message, "Begin another arena.", field="arena")


def follow_deployment(db: Session, row: SubmissionRow, settings: Settings) -> None:
    """Call it in the transaction that publishes the submission. Only its first deployment joins."""
    if not (name := row.content.arena) or row.deployed_at:
        return
    try:
        require_arena(db, name)
        require_may_join(db, name, rights_of(db, row.submitted_by, settings))
        db.add(EntrantRow(submission_id=row.id, arena=name, **Rating()._asdict()))
    except SlipwayError as error:
        warning = Finding(code="not_joined", field="arena", message=f"It did not join {name}. {error.message}")
        row.warnings = tuple(dict.fromkeys((*row.warnings, warning)))


def find_or_make_arena(db: Session, name: str, owner: str) -> ArenaRow:
    if not (arena := db.get(ArenaRow, name)):
        db.add(arena := ArenaRow(name=name, owner=owner, rules=Rules()))
        db.flush()
    return arena
