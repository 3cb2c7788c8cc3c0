"""Records battles, and the one vote that each takes."""

import secrets
from datetime import datetime

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from slipway.arenas.arena import Winner
from slipway.core.refusals import NotFoundError, WrongStateError
from slipway.ledger.database import Ledger, add_to
from slipway.ledger.tables import BattleRow, RecordRow, now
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
            raise NotFoundError("such battle", "Only its caller may vote on it, and only within a day.")
        if battle.has_vote:
            raise WrongStateError("This battle has its vote already.", "Ask for another battle.")
        battle.has_vote = True
        won, (a, b) = {"a": battle.a, "b": battle.b}.get(winner), sorted((battle.a, battle.b))
        pair = {"arena": battle.arena, "a": a, "b": b}
        add_to(db, RecordRow, pair, a_won=int(won == a), b_won=int(won == b), tied=int(won is None))


def forget(db: Session, before: datetime) -> None:
    db.execute(delete(BattleRow).where(BattleRow.at < before))
