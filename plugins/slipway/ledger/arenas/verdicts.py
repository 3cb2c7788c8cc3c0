"""Records an arena's judging, and says what is still to be done about it."""

import secrets
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from sqlalchemy import select
from sqlalchemy.orm import Session

from slipway.accounts.keys import PAGES_KEY
from slipway.arenas.ratings import Rating, Retirement, count_battles, fit, retirements
from slipway.core.dags import ENDPOINT_DAG
from slipway.core.errors import SlipwayError
from slipway.ledger.arenas import battles
from slipway.ledger.arenas.arena_queries import entrants_of, records_of, winner_of
from slipway.ledger.database import Ledger
from slipway.ledger.runs.tickets import find_run
from slipway.ledger.serving import endpoints, thumbs
from slipway.ledger.serving.endpoint_queries import pointing_to, running_canary, weights_of
from slipway.ledger.tables import ArenaRow, EndpointChangeRow, EntrantRow, KeyRow, RunRow, SubmissionRow, TokenRow, now
from slipway.serving.endpoints import NOT_MOVES, EndpointAction, EndpointRequest
from slipway.serving.feedback import VOTING_TIME
from slipway.serving.requests import RECORD_TIME
from slipway.settings import Settings

_IN_USE_FOR = timedelta(days=7)


class ArenaVerdict(NamedTuple):
    retired: list[Retirement]
    to_deactivate: list[SubmissionRow]
    canary: tuple[str, EndpointRequest] | None
    """The id and the request of a run that has yet to begin."""


def judge(ledger: Ledger, name: str, settings: Settings) -> ArenaVerdict:
    """It can be repeated, and then asks for whatever is still undone."""
    with ledger.reading() as db:  # The fit is too slow to hold the lock for.
        seen, records = db.get(ArenaRow, name), records_of(db, name)
        ratings = {each.submission_id: Rating(each.points, each.error) for each in entrants_of(db, name)}
    votes = count_battles(records).total() // 2
    if seen and votes != seen.rated_votes:
        ratings = fit(list(ratings), records)
    with ledger.writing() as db:
        arena, entrants = db.get(ArenaRow, name), entrants_of(db, name)
        if not (seen and arena and arena.created_at == seen.created_at):
            return ArenaVerdict([], [], None)  # It was deleted meanwhile.
        arena.rated_votes = votes
        rated = {each.submission_id: each for each in entrants if each.submission_id in ratings}
        for member, entrant in rated.items():
            entrant.points, entrant.error = ratings[member]
        battling = [member for member, entrant in rated.items() if entrant.is_battling]
        for each in (retired := list(retirements(battling, ratings, records, arena.rules))):
            entrant = rated[each.member]
            entrant.retired_at, entrant.why_retired = now(), each.reason
            entrant.lost_to, entrant.is_shown_worse = each.lost_to, each.is_shown_worse
        to_deactivate = [each.submission for each in entrants if _is_left_over(db, each)]
        return ArenaVerdict(retired, to_deactivate, _promotion(db, arena, entrants, settings))


def act_for_owner(ledger: Ledger, run_number: int, request: EndpointRequest) -> None:
    """A scheduled run has no user to hand on. So a winner's canary, known by its random id, gets the arena's owner."""
    with ledger.writing() as db:
        run = db.get_one(RunRow, run_number)
        winner = (
            select(ArenaRow).join(EntrantRow).filter_by(canary_run_id=run.run_id, submission_id=request.submission_id)
        )
        if (arena := db.scalar(winner)) and arena.rules.endpoint and request == _canary(arena, request.submission_id):
            run.user_name, run.for_arena = arena.owner, True


def forget_closed_votes(ledger: Ledger) -> None:
    with ledger.writing_own_rows() as db:
        battles.forget(db, now() - VOTING_TIME)
        thumbs.forget(db, now() - RECORD_TIME)


def _is_left_over(db: Session, entrant: EntrantRow) -> bool:
    """One that was redeployed since it was retired is wanted."""
    row, retired_at = entrant.submission, entrant.retired_at
    is_as_it_was = retired_at and row.should_serve and row.deployed_at and row.deployed_at < retired_at
    return bool(is_as_it_was) and not pointing_to(db, row.id) and not _is_called_by_id(db, row.id)


def _is_called_by_id(db: Session, submission_id: str) -> bool:
    """By an app. A chat on the pages does not count."""
    calls = select(TokenRow.day).join(KeyRow, KeyRow.id == TokenRow.key_id).where(KeyRow.name != PAGES_KEY)
    recent = calls.where(TokenRow.model == submission_id, TokenRow.day >= (now() - _IN_USE_FOR).date())
    return db.scalar(recent.limit(1)) is not None


def _promotion(
    db: Session, arena: ArenaRow, entrants: Sequence[EntrantRow], settings: Settings
) -> tuple[str, EndpointRequest] | None:
    if not ((name := arena.rules.endpoint) and (winner := winner_of(entrants))):
        return None
    if winner.canary_run_id and find_run(db, winner.canary_run_id, ENDPOINT_DAG):
        return None
    request, serving = _canary(arena, winner.submission_id), weights_of(db, name)
    if winner.submission_id in serving or running_canary(db, name):
        return None
    if equals := [
        each.submission_id for each in entrants if each.is_shown_worse is False and each.submission_id in serving
    ]:
        arena.promotion = f"{winner.submission_id} won, but was not shown to be better than {equals[0]}, which stays."
        return None
    won_at = max(filter(None, [arena.endpoint_set_at, *(each.retired_at for each in entrants)]))
    if _was_decided_otherwise(db, name, winner.submission_id, won_at):
        arena.promotion = f"{winner.submission_id} won, but {name} has been moved since, or away from it, and stays."
        return None
    try:
        endpoints.check_request(db, request, arena.owner, now(), settings)
    except SlipwayError as error:
        arena.promotion = f"{winner.submission_id} won, but {arena.owner} cannot promote it. {error.message}"
        return None
    winner.canary_run_id = winner.canary_run_id or f"canary__{name}__{secrets.token_hex(12)}"
    arena.promotion = f"{winner.submission_id} won, and was sent to {name} as a canary."
    return winner.canary_run_id, request


def _was_decided_otherwise(db: Session, name: str, winner: str, won_at: datetime) -> bool:
    """Someone has moved the endpoint since the arena was won, or has tried the winner there and left it."""
    change = EndpointChangeRow
    is_newer = (change.at > won_at) & change.action.not_in((*NOT_MOVES, EndpointAction.UNDO))
    decisions = select(change.id).filter_by(name=name).where(is_newer | (change.submission_id == winner))
    return db.scalar(decisions.limit(1)) is not None


def _canary(arena: ArenaRow, winner: str | None) -> EndpointRequest:
    return EndpointRequest(endpoint=str(arena.rules.endpoint), action=EndpointAction.CANARY, submission_id=winner)
