"""Makes, lists and revokes keys."""

import time

from sqlalchemy import select
from sqlalchemy.dialects.postgresql import insert
from sqlalchemy.orm import Session

from slipway.accounts.keys import MAX_KEYS_PER_OWNER, PAGES_KEY, Key, KeyRequest, NewKey, digest_of, new_secret
from slipway.core.errors import RefusalError, not_found
from slipway.core.text import quote
from slipway.ledger.accounts.teams import owner_for, rights_of
from slipway.ledger.database import Ledger
from slipway.ledger.runs.tickets import find
from slipway.ledger.serving import routing_queries
from slipway.ledger.tables import ArenaRow, EndpointRow, KeyRow, now
from slipway.serving.access import PageToken
from slipway.settings import Settings


def create(ledger: Ledger, user: str, request: KeyRequest, settings: Settings) -> NewKey:
    """A name that nothing has yet is allowed. It will open only what the key's owner makes under it."""
    secret = new_secret()
    with ledger.writing() as db:
        owner = str(owner_for(db, rights_of(db, user, settings), request.team))
        existing, rights = [key.name for key in live_keys(db, owner)], rights_of(db, owner, settings)
        if request.name in existing:
            raise RefusalError(409, f"{owner} has a key {request.name} already.", "Revoke it, or choose another name.")
        if len(existing) >= MAX_KEYS_PER_OWNER:
            raise RefusalError(409, f"{owner} has {MAX_KEYS_PER_OWNER} keys, which is the limit.", "Revoke some.")
        for model in request.models or ():
            if not all(map(rights.may_manage, _owners_of(db, model))):
                whose = f"the team {request.team}'s" if request.team else "yours"
                message = f"{model} is not {whose}, so you may not make a key for it."
                raise RefusalError(403, message, "Ask its owner for one.")
        expires_at = now() + request.expires if request.expires else None
        asked = request.model_dump(exclude={"expires", "team"})
        db.add(KeyRow(**asked, owner=owner, digest=digest_of(secret), expires_at=expires_at))
        unknown = [model for model in request.models or () if not _owners_of(db, model)]
    warnings = (f"Nothing is called {name} yet. The key will open it if {owner} makes it." for name in unknown)
    return NewKey(name=request.name, key=secret, owner=owner, warnings=tuple(warnings))


def revoke(ledger: Ledger, user: str, owner: str, name: str, settings: Settings) -> Key:
    """Its row stays, for its counts."""
    with ledger.writing() as db:
        if not rights_of(db, user, settings).owns(owner):
            raise RefusalError(403, "That key is someone else's.", "Ask its owner, or one of Slipway's admins.")
        if not (row := next((key for key in live_keys(db, owner) if key.name == name), None)):
            raise not_found(f"key {quote(name)} of {owner}", "Check it and its owner with `slipway keys list`.")
        row.revoked_at = now()
        return Key.model_validate(row, from_attributes=True)


def visible_to(ledger: Ledger, user: str, settings: Settings) -> list[Key]:
    """Those of a user and of the user's teams. Admins see all."""
    with ledger.reading() as db:
        rights = rights_of(db, user, settings)
        rows = live_keys(db) if rights.is_admin else live_keys(db, *rights.owners)
        return [Key.model_validate(row, from_attributes=True) for row in rows]


def live_keys(db: Session, *owners: str) -> list[KeyRow]:
    """Of those owners, or of all."""
    query = (
        select(KeyRow).filter_by(revoked_at=None).where(KeyRow.name != PAGES_KEY).order_by(KeyRow.owner, KeyRow.name)
    )
    return list(db.scalars(query.where(KeyRow.owner.in_(owners)) if owners else query))


def page_token(ledger: Ledger, user: str, model: str) -> str:
    """With this, Airflow calls one submission or arena for the user. Check first that the user may."""
    own = select(KeyRow.id).filter_by(owner=user, name=PAGES_KEY)
    with ledger.writing_own_rows() as db:
        if not db.scalar(own):
            row = {"owner": user, "name": PAGES_KEY, "digest": digest_of(new_secret()), "models": ()}
            db.execute(insert(KeyRow).values(row).on_conflict_do_nothing())
        return PageToken(db.scalars(own).one(), model).sign(routing_queries.secret(db), time.time())


def _owners_of(db: Session, name: str) -> list[str | None]:
    """Of everything that has that name."""
    endpoint = db.scalar(select(EndpointRow).filter_by(name=name).where(EndpointRow.submission_id.is_not(None)))
    return [each.owner for each in (find(db, name), endpoint, db.get(ArenaRow, name)) if each]
