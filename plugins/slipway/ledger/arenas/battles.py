"""Records battles, and the one vote that each takes."""

import secrets
from datetime import datetime

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from slipway.arenas.arena import Opponents, Winner
from slipway.core.errors import RefusalError, not_found
from slipway.ledger.database import Ledger, add_to
from slipway.ledger.tables import ArenaRow, BattleRow, RecordRow, now
from slipway.serving.feedback import VOTING_TIME


def record(ledger: Ledger, arena: str, a: str, b: str, voter: str) -> str:
    """Call it only once both sides have answered. Returns the battle's id."""
    with ledger.writing_own_rows() as db:
        db.add(battle := BattleRow(id=f"battle-{secrets.token_hex(16)}", arena=arena, a=a, b=b, voter=voter))
    return battle.id


def vote(ledger: Ledger, battle_id: str, voter: str, winner: Winner) -> None:
    theirs = select(BattleRow).filter_by(id=battle_id, voter=voter).where(BattleRow.at > now() - VOTING_TIME)
    with ledger.writing_own_rows() as db:
        if not (battle := battle_id.isprintable() and db.scalar(theirs.with_for_update())):
            raise _no_battle()
        if battle.has_vote:
            raise RefusalError(409, "This battle has its vote already.", "Ask for another battle.")
        battle.has_vote = True
        won, (a, b) = {"a": battle.a, "b": battle.b}.get(winner), sorted((battle.a, battle.b))
        pair = {"arena": battle.arena, "a": a, "b": b}
        add_to(db, RecordRow, pair, a_won=int(won == a), b_won=int(won == b), tied=int(won is None))


def arena_of(ledger: Ledger, battle_id: str) -> ArenaRow:
    query = select(ArenaRow).join(BattleRow, BattleRow.arena == ArenaRow.name).where(BattleRow.id == battle_id)
    with ledger.reading() as db:
        arena: ArenaRow | None = db.scalar(query) if battle_id.isprintable() else None
    if not arena:
        raise _no_battle()
    return arena


def opponents(ledger: Ledger, battle_id: str) -> Opponents:
    with ledger.reading() as db:
        battle = db.get(BattleRow, battle_id) if battle_id.isprintable() else None
    if not battle:
        raise _no_battle()
    if not battle.has_vote:
        raise RefusalError(409, "A battle stays blind until it has its vote.", "Vote first.")
    return Opponents(a=battle.a, b=battle.b)


def _no_battle() -> RefusalError:
    return not_found("such battle", "Only its caller may vote on it, and only within a day.")


def forget(db: Session, before: datetime) -> None:
    db.execute(delete(BattleRow).where(BattleRow.at < before))
