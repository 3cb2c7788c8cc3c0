"""Makes, lists and revokes keys."""

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from slipway.accounts.keys import MAX_KEYS_PER_OWNER, Key, KeyRequest, NewKey, digest_of, new_secret
from slipway.accounts.rights import may_manage
from slipway.core.refusals import NotAllowedError, NotFoundError, WrongStateError
from slipway.core.text import quote
from slipway.ledger.database import Ledger
from slipway.ledger.runs.tickets import find
from slipway.ledger.tables import ArenaRow, EndpointRow, KeyRow, now
from slipway.settings import Settings


def create(ledger: Ledger, owner: str, request: KeyRequest, settings: Settings) -> NewKey:
    """A name that nothing has yet is allowed. It will open only what the key's owner makes under it."""
    secret = new_secret()
    with ledger.writing() as db:
        if _find(db, owner, request.name):
            raise WrongStateError(f"You have a key {request.name} already.", "Revoke it, or choose another name.")
        if (
            db.scalars(select(func.count()).select_from(KeyRow).filter_by(owner=owner, revoked_at=None)).one()
            >= MAX_KEYS_PER_OWNER
        ):
            raise WrongStateError(f"You have {MAX_KEYS_PER_OWNER} keys, which is the limit.", "Revoke some.")
        for model in request.models or ():
            if not all(may_manage(owner, its_owner, settings) for its_owner in _owners_of(db, model)):
                raise NotAllowedError(
                    f"{model} is not yours, so you may not make a key for it.", "Ask its owner for one."
                )
        expires_at = now() + request.expires if request.expires else None
        db.add(
            KeyRow(
                **request.model_dump(exclude={"expires"}), owner=owner, digest=digest_of(secret), expires_at=expires_at
            )
        )
    return NewKey(name=request.name, key=secret)


def revoke(ledger: Ledger, user: str, owner: str, name: str, settings: Settings) -> Key:
    """Its row stays, for its counts."""
    if user not in (owner, *settings.admins):
        raise NotAllowedError("That key is someone else's.", "Ask its owner, or one of Slipway's admins.")
    with ledger.writing() as db:
        if not (row := _find(db, owner, name)):
            raise NotFoundError(f"key {quote(name)}", "Check it with `slipway keys list`.")
        row.revoked_at = now()
        return Key.model_validate(row, from_attributes=True)


def visible_to(ledger: Ledger, user: str, settings: Settings) -> list[Key]:
    """A user's own. Admins see all."""
    query = select(KeyRow).filter_by(revoked_at=None).order_by(KeyRow.owner, KeyRow.name)
    with ledger.reading() as db:
        rows = db.scalars(query if user in settings.admins else query.filter_by(owner=user))
        return [Key.model_validate(row, from_attributes=True) for row in rows]


def _find(db: Session, owner: str, name: str) -> KeyRow | None:
    return db.scalar(select(KeyRow).filter_by(owner=owner, name=name, revoked_at=None))


def _owners_of(db: Session, name: str) -> list[str | None]:
    """Of everything that has that name."""
    endpoint = db.get(EndpointRow, name)
    rows = find(db, name), find(db, endpoint.submission_id if endpoint else None)
    arena = db.get(ArenaRow, name)
    return [row.submitted_by for row in rows if row] + ([arena.owner] if arena else [])
