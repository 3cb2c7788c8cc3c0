"""Who has pushed what, how much of their limit it takes, and which pushes are still needed."""

import secrets
from collections import defaultdict
from datetime import timedelta

from sqlalchemy import Text, cast, delete, func, select, update
from sqlalchemy.orm import Session, load_only

from slipway.core.errors import RefusalError, not_found
from slipway.core.text import format_size, list_first
from slipway.ledger.accounts.teams import owner_for, rights_of
from slipway.ledger.database import Ledger
from slipway.ledger.tables import EndpointRow, PushedFileRow, PushRow, SubmissionRow, now
from slipway.settings import Settings
from slipway.storage.keys import pushes_uri
from slipway.storage.pushes import Push, PushRequest
from slipway.submission.status import Status

_TIME_TO_FINISH = timedelta(hours=24)
"""From when it was last asked about."""
_MAX_FILES_PER_OWNER, _MAX_PUSHES_PER_OWNER = 50_000, 2000
_MAKE_ROOM = "See `slipway pushes`, and remove some with --remove."


def reserve(
    ledger: Ledger, request: PushRequest, user: str, settings: Settings
) -> tuple[PushRow, dict[str, PushedFileRow]]:
    """The push, and its files by name. Call it before writing to S3, so that the sweeper knows of all that is there."""
    with ledger.writing() as db:
        owner = str(owner_for(db, rights_of(db, user, settings), request.team))
        same = select(PushRow).filter_by(owner=owner, name=request.name, digest=request.digest, is_deleting=False)
        push = db.scalar(same.order_by(PushRow.created_at).limit(1)) or _add(db, request, owner, settings)
        push.needed_at = now()
        return push, {name: db.get_one(PushedFileRow, uri) for name, uri in push.files.items()}


def _add(db: Session, request: PushRequest, owner: str, settings: Settings) -> PushRow:
    stored = db.scalars(select(PushedFileRow).filter_by(owner=owner)).all()
    known = {each.digest: each.uri for each in stored if not each.is_deleting}
    new = {each.digest: each.size for each in request.files.values() if each.digest not in known}
    used, more, limit = sum(each.size for each in stored), sum(new.values()), settings.push_limit_gb * 1e9
    if used + more > limit:
        sizes = f"{format_size(more)}, and {owner} has used {format_size(used)} of {format_size(limit)}"
        raise RefusalError(413, f"This push needs {sizes}.", f"{_MAKE_ROOM} An admin can raise SLIPWAY_PUSH_LIMIT_GB.")
    pushes = db.scalars(select(func.count()).where(PushRow.owner == owner)).one()
    if pushes >= _MAX_PUSHES_PER_OWNER or len(stored) + len(new) > _MAX_FILES_PER_OWNER:
        limits = f"{_MAX_PUSHES_PER_OWNER:,} pushes, of {_MAX_FILES_PER_OWNER:,} files"
        raise RefusalError(413, f"An owner may have {limits}.", _MAKE_ROOM)
    root = pushes_uri(settings.model_bucket, settings.installation)
    for digest, size in new.items():
        known[digest] = f"{root}_files/{secrets.token_hex(16)}/"
        db.add(PushedFileRow(uri=known[digest], owner=owner, digest=digest, size=size))
    push = PushRow(
        uri=f"{root}{request.name}/push-{secrets.token_hex(12)}",
        owner=owner,
        name=request.name,
        digest=request.digest,
        size=sum(each.size for each in request.files.values()),
        files={name: known[each.digest] for name, each in request.files.items()},
    )
    db.add(push)
    db.flush()
    return push


def record_upload(ledger: Ledger, file: PushedFileRow, upload_id: str) -> bool:
    """False if another request has begun one since that row was read, or the file is being deleted."""
    change = update(PushedFileRow).filter_by(uri=file.uri, upload_id=file.upload_id, is_deleting=False)
    with ledger.writing_own_rows() as db:
        return bool(db.scalar(change.values(upload_id=upload_id).returning(PushedFileRow.uri)))


def record_complete(ledger: Ledger, row: PushRow | PushedFileRow) -> bool:
    """False if it was removed meanwhile."""
    change = update(table := type(row)).filter_by(uri=row.uri, is_deleting=False).values(is_complete=True)
    with ledger.writing_own_rows() as db:
        return bool(db.scalar(change.returning(table.uri)))


def require_there(ledger: Ledger, uri: str) -> None:
    with ledger.reading() as db:
        if not _usable(db, uri):
            raise RefusalError(409, f"{uri} has been removed.", "Submit its folder again.")


def require_own(ledger: Ledger, uri: str, user: str | None, settings: Settings) -> None:
    """Not even an admin may submit another's."""
    with ledger.reading() as db:
        if not ((push := _usable(db, uri)) and push.owner in rights_of(db, user, settings).owners):
            remedy = "Push the folder again. For a team to share it, give --team."
            raise RefusalError(403, f"{uri} is not a push of yours or of your teams, or it has been removed.", remedy)


def visible_to(ledger: Ledger, user: str, settings: Settings) -> list[Push]:
    """Newest first. Admins see all."""
    with ledger.reading() as db:
        return list(_described(db, _listed_for(db, user, settings)).values())


def remove(ledger: Ledger, name: str, user: str, settings: Settings) -> list[Push]:
    """Marks the user's and the user's teams' pushes of that name that no submission needs."""
    with ledger.writing() as db:
        owners = rights_of(db, user, settings).owners
        rows = [each for each in _listed_for(db, user, settings) if each.name == name and each.owner in owners]
        if not (found := _described(db, rows)):
            raise not_found(f"push {name} of yours", "Check it with `slipway pushes`.")
        if not (unneeded := {row: push for row, push in found.items() if not push.needed_by}):
            users = list_first([each for push in found.values() for each in push.needed_by])
            raise RefusalError(409, f"{name} is needed by {users}.", "Tear those down first.")
        for row in unneeded:
            row.is_deleting = True
    return list(unneeded.values())


def mark_unneeded(ledger: Ledger, settings: Settings) -> list[PushRow | PushedFileRow]:
    """All that is to be deleted from S3. Nothing takes it up again."""
    with ledger.writing() as db:
        if pushes := db.scalars(select(PushRow)).all():
            needed, time_to_keep = _needed(db), timedelta(days=settings.push_keep_days)
            db.execute(update(PushRow).where(PushRow.uri.in_(needed)).values(needed_at=now()))
            for push in pushes:
                push.is_deleting |= now() > push.needed_at + (time_to_keep if push.is_complete else _TIME_TO_FINISH)
        in_use = {uri for push in pushes if not push.is_deleting for uri in push.files.values()}
        unused = [db.get_one(PushedFileRow, uri) for uri in db.scalars(select(PushedFileRow.uri)) if uri not in in_use]
        for file in unused:
            file.is_deleting = True
    return [*(push for push in pushes if push.is_deleting), *unused]


def forget(ledger: Ledger, row: PushRow | PushedFileRow) -> None:
    """Call it once that is gone from S3."""
    with ledger.writing_own_rows() as db:
        db.execute(delete(type(row)).filter_by(uri=row.uri))


def _usable(db: Session, uri: str) -> PushRow | None:
    return db.scalar(select(PushRow).filter_by(uri=uri, is_complete=True, is_deleting=False))


def _listed_for(db: Session, user: str, settings: Settings) -> list[PushRow]:
    rights, query = rights_of(db, user, settings), select(PushRow).filter_by(is_deleting=False)
    query = query if rights.is_admin else query.where(PushRow.owner.in_(rights.owners))
    return list(db.scalars(query.order_by(PushRow.created_at.desc())))


def _described(db: Session, rows: list[PushRow]) -> dict[PushRow, Push]:
    needed = _needed(db)
    return {
        row: Push.model_validate(vars(row) | {"model_repo": row.uri, "needed_by": needed.get(row.uri, ())})
        for row in rows
    }


def _needed(db: Session) -> dict[str, list[str]]:
    """By repo, the submissions that could be built from it again: all but those torn down that no rollback leads to."""
    row, needed = SubmissionRow, defaultdict(list)
    may_return = (row.status != Status.TORNDOWN) | row.id.in_(select(EndpointRow.previous))
    names_one = cast(row.content, Text).contains("/pushes/") | cast(row.plan, Text).contains("/pushes/")
    for each in db.scalars(select(row).where(may_return, names_one).options(load_only(row.id, row.content, row.plan))):
        asked = each.content.model_repo, each.content.base_repo, each.content.reward_repo
        for repo in {*filter(None, asked), *(each.plan.commits if each.plan else ())}:
            needed[repo].append(each.id)
    return needed
