"""Puts each `slipway apply` in order, and reads what they have made."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import NamedTuple

from sqlalchemy import JSON, select, type_coerce
from sqlalchemy.orm import Session

from slipway.accounts.rights import team_owner
from slipway.ledger.accounts.teams import rights_of
from slipway.ledger.database import Ledger, is_any
from slipway.ledger.runs.tickets import overtaken_apply_error
from slipway.ledger.serving.endpoint_queries import list_endpoints
from slipway.ledger.tables import ApplyRow, EndpointChangeRow, EndpointRow, RunRow, SubmissionRow, now
from slipway.reports.applied import APPLY_TAG, Applied, Hold, HoldCause, Scope, Version
from slipway.serving.endpoints import EndpointAction
from slipway.settings import Settings
from slipway.submission.status import Status

_DIGEST = type_coerce(SubmissionRow.asked, JSON)["applied_from"].as_string()


class _Move(NamedTuple):
    action: EndpointAction
    digest: str | None
    """Of the entry that its submission was made from."""
    by_apply: bool
    by_arena: bool


def begin(ledger: Ledger, user: str, scope: Scope, requested_at: datetime, settings: Settings) -> int:
    """Returns its number. From now on, no earlier `apply` of the same models starts anything."""
    with ledger.writing() as db:
        rights = rights_of(db, user, settings)
        for owner in scope.owners:
            rights.require_may_manage("That fleet", owner)
        db.add(row := ApplyRow(user_name=user, requested_at=min(requested_at, now()), scope=scope))
    return row.id


def applied_by(
    ledger: Ledger, user: str, settings: Settings, number: int | None = None, teams: Sequence[str] = ()
) -> Applied:
    """`number` is that of the `apply` that asks. An admin also gets the fleets of `teams`."""
    at, endpoints = now(), list_endpoints(ledger)
    with ledger.reading() as db:
        rights = rights_of(db, user, settings)
        owners = rights.owners | set(filter(rights.owns, map(team_owner, teams)))
        rows = select(SubmissionRow).where(SubmissionRow.owner.in_(owners), SubmissionRow.status != Status.TORNDOWN)
        versions = tuple(map(_version, db.scalars(rows.where(_DIGEST.is_not(None)).order_by(SubmissionRow.number))))
        moves = _moves(db, [each.name for each in endpoints if each.owner in owners])
        overtaken = overtaken_apply_error(db, own) if (own := db.get(ApplyRow, number or 0)) else None
    return Applied(
        user=user,
        at=at,
        versions=versions,
        endpoints=tuple(endpoints),
        own_endpoints=tuple(name for name, history in sorted(moves.items()) if history[0].by_apply),
        holds=tuple(hold for name, history in moves.items() for hold in _holds(name, history)),
        overtaken=overtaken and overtaken.at("apply"),
    )


def _moves(db: Session, names: list[str]) -> dict[str, list[_Move]]:
    """Of each of those endpoints since it was made, oldest first."""
    change = EndpointChangeRow
    query = (
        select(change.name, change.action, _DIGEST, RunRow.run_id.contains(APPLY_TAG), RunRow.for_arena)
        .join_from(change, RunRow)
        .join(EndpointRow, (EndpointRow.name == change.name) & (change.at >= EndpointRow.created_at))
        .join(SubmissionRow, SubmissionRow.id == change.submission_id)
        .where(is_any(change.name, names))
    )
    moves = defaultdict(list)
    for name, *move in db.execute(query.order_by(change.id)):
        moves[name].append(_Move._make(move))
    return moves


def _holds(endpoint: str, moves: Sequence[_Move]) -> Iterator[Hold]:
    """A hold lasts until `apply` moves the endpoint again, or someone promotes that version by hand."""
    arrived: dict[str, Hold | None] = {}
    for move in moves:
        if move.by_arena or move.action in (EndpointAction.ROLLBACK, EndpointAction.UNDO):
            is_undo = move.action is EndpointAction.UNDO
            cause: HoldCause = "arena's winner" if move.by_arena else "failed canary" if is_undo else "rollback"
            arrived = {
                each: hold or Hold(endpoint=endpoint, applied_from=each, cause=cause) for each, hold in arrived.items()
            }
        elif move.digest:
            arrived = ({} if move.by_apply else arrived) | {move.digest: None}
    return filter(None, arrived.values())


def _version(row: SubmissionRow) -> Version:
    return Version(
        name=row.model_name,
        submission_id=row.id,
        applied_from=str(row.asked.applied_from),
        is_deployed=row.should_serve,
        is_inactive=row.status is Status.INACTIVE and not row.closing,
        replicas=row.replicas,
        owner=row.owner,
        asked=row.asked,
        commits=row.plan.commits if row.plan else {},
    )
