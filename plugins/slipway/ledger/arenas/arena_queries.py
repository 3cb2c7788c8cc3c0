"""Reads arenas and their leaderboards."""

from collections.abc import Sequence

from sqlalchemy import func, select
from sqlalchemy.orm import Session, joinedload

from slipway.arenas.arena import Arena, ArenaSummary, Membership, Standing
from slipway.arenas.ratings import Record, count_battles, fit
from slipway.core.errors import not_found
from slipway.core.text import quote
from slipway.ledger.accounts.quotas import gpu_seconds_per_reply
from slipway.ledger.database import Ledger
from slipway.ledger.serving import thumbs
from slipway.ledger.tables import ArenaRow, EntrantRow, RecordRow, SubmissionRow
from slipway.submission.status import Status


def list_arenas(ledger: Ledger) -> list[ArenaSummary]:
    members = select(func.count()).where(EntrantRow.arena == ArenaRow.name)
    votes = select(func.sum(RecordRow.a_won + RecordRow.b_won + RecordRow.tied)).where(RecordRow.arena == ArenaRow.name)
    query = select(ArenaRow, members.scalar_subquery(), votes.scalar_subquery()).order_by(ArenaRow.name)
    with ledger.reading() as db:
        return [
            ArenaSummary(name=row.name, owner=row.owner, rules=row.rules, members=count, battles=battles or 0)
            for row, count, battles in db.execute(query)
        ]


def arenas_in_use(ledger: Ledger) -> list[str]:
    """Those with a member that is deployed. Nothing can happen in the others."""
    query = select(EntrantRow.arena).join(SubmissionRow).where(SubmissionRow.should_serve).distinct()
    with ledger.reading() as db:
        return sorted(db.scalars(query))


def describe(ledger: Ledger, name: str) -> Arena:
    with ledger.reading() as db:
        row, leaderboard = require_arena(db, name), _leaderboard(db, name)
    return Arena(
        name=name,
        owner=row.owner,
        rules=row.rules,
        members=len(leaderboard),
        battles=sum(each.battles for each in leaderboard) // 2,
        leaderboard=tuple(leaderboard),
        winner=next((each.submission_id for each in leaderboard if each.state == "winner"), None),
        promotion=row.promotion,
    )


def exists(ledger: Ledger, name: str) -> bool:
    with ledger.reading() as db:
        return db.get(ArenaRow, name) is not None


def winner_of(entrants: Sequence[EntrantRow]) -> EntrantRow | None:
    """The last one left. It must have retired another: a member that is merely alone has won nothing."""
    left = [each for each in entrants if each.is_battling]
    return left[0] if len(left) == 1 and left[0].submission_id in (each.lost_to for each in entrants) else None


def require_arena(db: Session, name: str) -> ArenaRow:
    row = db.get(ArenaRow, name) if name.isprintable() else None
    if row is None:
        raise not_found(f"arena {quote(name)}", "Check it with `slipway arenas`.")
    return row


def entrants_of(db: Session, name: str) -> Sequence[EntrantRow]:
    query = select(EntrantRow).filter_by(arena=name).order_by(EntrantRow.submission_id)
    return db.scalars(query.options(joinedload(EntrantRow.submission))).all()


def records_of(db: Session, name: str) -> list[Record]:
    columns = (getattr(RecordRow, column) for column in Record._fields)
    return list(map(Record._make, db.execute(select(*columns).filter_by(arena=name))))


def membership(db: Session, submission_id: str) -> Membership | None:
    entrant = db.get(EntrantRow, submission_id)
    return Membership(name=entrant.arena, retired=entrant.why_retired) if entrant else None


def _leaderboard(db: Session, name: str) -> list[Standing]:
    entrants, records = entrants_of(db, name), records_of(db, name)
    ratings, battles = fit([each.submission_id for each in entrants], records), count_battles(records)
    costs = {each.submission_id: gpu_seconds_per_reply(each.submission) for each in entrants}
    rivals, winner = [each.submission_id for each in entrants if each.is_battling], winner_of(entrants)
    values = {each: (ratings[each].points, -cost) for each in rivals if (cost := costs[each]) and battles[each]}

    def standing(entrant: EntrantRow) -> Standing:
        row, rating = entrant.submission, ratings[entrant.submission_id]
        cost, value = costs[row.id], values.get(row.id)
        return Standing(
            submission_id=row.id,
            model_name=row.model_name,
            rating=round(rating.points, 1),
            low=round(rating.interval[0], 1),
            high=round(rating.interval[1], 1),
            battles=battles[row.id],
            retired=entrant.retired_at is not None,
            why_retired=entrant.why_retired,
            battling=entrant.is_battling,
            state="winner" if entrant is winner else _state_of(entrant),
            latency_s=row.stress.percentiles.get("50") if row.stress else None,
            gpu_seconds_per_1000=round(1000 * cost, 1) if cost else None,
            is_best_value=value is not None and not any(_dominates(other, value) for other in values.values()),
            thumbs=thumbs.of_submission(db, row.id),
        )

    return sorted(map(standing, entrants), key=lambda each: (not each.battles, -each.rating))


def _state_of(entrant: EntrantRow) -> str:
    if entrant.is_battling or entrant.retired_at:
        return "retired" if entrant.retired_at else "battling"
    row = entrant.submission
    words = {Status.INACTIVE: "deactivated", Status.TORNDOWN: "torn down", Status.PENDING: "being redeployed"}
    return "being ended" if row.closing else words.get(row.status, row.status)


def _dominates(one: tuple[float, float], other: tuple[float, float]) -> bool:
    return one != other and one[0] >= other[0] and one[1] >= other[1]
