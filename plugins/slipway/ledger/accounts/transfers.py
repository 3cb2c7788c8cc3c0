"""Moves all that one owner has to another."""

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from slipway.accounts.rights import Transfer, own_developer, team_of, team_owner
from slipway.core.errors import RefusalError, not_found
from slipway.core.text import list_first, quote
from slipway.ledger.accounts import billing, quotas
from slipway.ledger.accounts.keys import live_keys
from slipway.ledger.accounts.teams import rights_of, team_exists
from slipway.ledger.database import Ledger
from slipway.ledger.serving import members
from slipway.ledger.tables import ArenaRow, EndpointRow, PushedFileRow, PushRow, SubmissionRow, SuiteRow
from slipway.settings import Settings
from slipway.submission.status import LIVE, Status

_USER_PREFIX = "user:"


def transfer(ledger: Ledger, from_name: str, to_name: str, user: str, settings: Settings) -> Transfer:
    """The receiver pays from now on. So the user must be an admin, or have a part in both owners."""
    with ledger.writing() as db:
        giver, receiver = _owner_named(db, from_name), _owner_named(db, to_name)
        rights = rights_of(db, user, settings)
        if not (rights.owns(giver) and rights.owns(receiver)):
            message = f"You may transfer only between yourself and your teams, and not from {giver} to {receiver}."
            raise RefusalError(403, message, "Ask one of Slipway's admins.")
        if giver == receiver:
            raise RefusalError(409, f"{giver} is named twice.", "Name two different owners.")
        rows = db.scalars(select(SubmissionRow).filter_by(owner=giver).order_by(SubmissionRow.number)).all()
        endpoints = db.scalars(select(EndpointRow).filter_by(owner=giver).where(EndpointRow.submission_id.is_not(None)))
        arenas = db.scalars(select(ArenaRow).filter_by(owner=giver))
        named: list[EndpointRow | ArenaRow] = [*endpoints, *arenas]
        in_use = [row.id for row in rows if row.status is not Status.TORNDOWN] + [each.name for each in named]
        key_names = _move_keys(db, giver, receiver, in_use)
        suites = db.scalars(select(SuiteRow).filter_by(owner=giver).order_by(SuiteRow.name)).all()
        pushes = db.scalars(update(PushRow).filter_by(owner=giver).values(owner=receiver).returning(PushRow.name)).all()
        db.execute(update(PushedFileRow).filter_by(owner=giver).values(owner=receiver))
        if not (rows or named or key_names or suites or pushes):
            raise RefusalError(409, f"{giver} owns nothing.", "Check the name. `slipway keys list` shows owners.")
        for each in named:
            each.owner = receiver
        for suite in suites:
            suite.owner = receiver
        _move_submissions(db, list(rows), receiver, settings)
    return Transfer(
        from_owner=giver,
        to_owner=receiver,
        submissions=tuple(row.id for row in rows),
        endpoints=tuple(sorted(each.name for each in named if isinstance(each, EndpointRow))),
        arenas=tuple(sorted(each.name for each in named if isinstance(each, ArenaRow))),
        suites=tuple(suite.name for suite in suites),
        keys=key_names,
        pushes=tuple(sorted(set(pushes))),
    )


def _owner_named(db: Session, name: str) -> str:
    """A bare name is a team's if there is such a team. `user:` or `team:` before it leaves no doubt."""
    if name.startswith(_USER_PREFIX):
        return name.removeprefix(_USER_PREFIX)
    if team_exists(db, team := team_of(name) or name):
        return team_owner(team)
    if team_of(name):
        raise not_found(f"team {quote(team)}", "Check it with `slipway teams list`.")
    return name


def _move_keys(db: Session, giver: str, receiver: str, models: list[str]) -> tuple[str, ...]:
    keys, taken = live_keys(db, giver), {key.name for key in live_keys(db, receiver)}
    if both := [key.name for key in keys if key.name in taken]:
        raise RefusalError(409, f"{giver} and {receiver} both have the key {list_first(both)}.", "Revoke one of each.")
    for key in keys:
        # Whoever holds a key to all of the giver's models must not gain the receiver's.
        key.owner, key.models = receiver, tuple(dict.fromkeys(models)) if key.models is None else key.models
    return tuple(key.name for key in keys)


def _move_submissions(db: Session, rows: list[SubmissionRow], receiver: str, settings: Settings) -> None:
    """One that a portal charged to a developer of its own stays on that developer's bill."""
    payer = own_developer(receiver)
    recharged = [row for row in rows if row.developer_uid == own_developer(row.owner)]
    for row in recharged:
        row.developer_uid = payer
    for row in rows:
        row.owner, shown = receiver, {"team": team_of(receiver), "developer_uid": row.developer_uid}
        row.content = row.content.model_copy(update=shown)
        row.plan = row.plan and row.plan.model_copy(update={"submission": row.served.model_copy(update=shown)})
    for row in recharged:
        if row.status in LIVE or row.closing:
            billing.change_payer(db, row.id, payer, settings)
            members.record_stay(db, row)
    if any(row.status in LIVE for row in recharged):
        quotas.require_within_own_quotas(db, payer, settings)
