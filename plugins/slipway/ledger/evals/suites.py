"""Adds, finds and removes suites."""

import hashlib
import uuid
from collections.abc import Iterable
from datetime import timedelta

from sqlalchemy import Select, delete, select, update
from sqlalchemy.orm import Session

from slipway.accounts.rights import Rights
from slipway.core.errors import RefusalError
from slipway.core.text import list_first
from slipway.evaluation.suites.cases import SuiteFile
from slipway.evaluation.suites.results import Suite
from slipway.ledger.accounts.teams import owner_for, rights_of
from slipway.ledger.database import Ledger
from slipway.ledger.runs.tickets import find
from slipway.ledger.tables import EndpointRow, SuiteRow, SuiteVersionRow, now
from slipway.planning.plan import CalibrationSuite
from slipway.settings import Settings
from slipway.storage.keys import suite_uri
from slipway.submission.model import EvalRule

_UPLOAD_TIME = timedelta(hours=1)
_UNNAMED_LIFETIME = timedelta(days=7)


def _in_use() -> Select[SuiteVersionRow]:
    row = SuiteVersionRow
    is_kept = row.expires_at.is_(None) | (row.expires_at > now())
    return select(row).where(row.added_at.is_not(None), is_kept).order_by(row.name, row.added_at.desc())


def latest(db: Session, name: str, field: str = "evals") -> SuiteVersionRow:
    if version := db.scalar(_in_use().filter_by(name=name).limit(1)):
        return version
    raise RefusalError(404, f"There is no suite {name}.", "Add it with `slipway evals add`.", field)


def still_there(db: Session, rules: Iterable[EvalRule]) -> list[EvalRule]:
    return [rule for rule in rules if db.scalar(_in_use().filter_by(name=rule.suite).limit(1))]


def require_own(db: Session, name: str, rights: Rights, field: str = "evals") -> SuiteVersionRow:
    """Others could read its cases from what their model is asked."""
    if not rights.owns((version := latest(db, name, field)).suite.owner):
        message = f"The suite {name} belongs to {version.suite.owner}, so you may not use it."
        raise RefusalError(403, message, "Use one of your own, or leave it out.", field)
    return version


def own_if_there(db: Session, name: str, rights: Rights) -> SuiteVersionRow | None:
    return require_own(db, name, rights) if db.scalar(_in_use().filter_by(name=name).limit(1)) else None


def require_may_require(db: Session, rules: Iterable[EvalRule], rights: Rights) -> None:
    """For a submission's or an endpoint's suites."""
    for rule in rules:
        if require_own(db, rule.suite, rights).expires_at:
            message = f"{rule.suite} is a file that was given to `slipway eval`, and is kept only for a while."
            raise RefusalError(409, message, "Add it under a name, with `slipway evals add`.", "evals")


def for_calibration(db: Session, name: str, rights: Rights) -> CalibrationSuite:
    version = require_own(db, name, rights, "calibration")
    return CalibrationSuite(owner=version.suite.owner, digest=version.digest, uri=version.uri)


def require_judge(db: Session, judge: str | None, owner: str, settings: Settings) -> None:
    """It works for the suite's owner, who must therefore be able to manage it."""
    if judge is None:
        return
    if not ((row := find(db, judge)) and row.should_serve):
        remedy = "Deploy it, or add the suite with another judge."
        raise RefusalError(409, f"The suite's judge, {judge}, is not deployed.", remedy, "evals")
    if not rights_of(db, owner, settings).may_manage(row.owner):
        raise RefusalError(403, f"{judge} is not {owner}'s, so it may not judge that suite.", "Name another.", "evals")


def begin_adding(
    ledger: Ledger, name: str | None, file: SuiteFile, user: str, team: str | None, settings: Settings
) -> SuiteVersionRow:
    """Call it before writing to S3, so that the sweeper knows of every suite that is there.

    The same cases get the same version again, and so keep their replies. Without a name, it is given one.
    """
    with ledger.writing() as db:
        rights, digest = rights_of(db, user, settings), file.digest
        owner = str(owner_for(db, rights, team))
        name = name or f"file-{hashlib.sha256(f'{owner} {digest}'.encode()).hexdigest()[:16]}"
        suite = db.get(SuiteRow, name) or SuiteRow(name=name, owner=owner)
        if not rights.owns(suite.owner) or (team and suite.owner != owner):
            raise RefusalError(403, f"The suite {name} belongs to {suite.owner}.", "Choose another name.")
        require_judge(db, file.judge, suite.owner, settings)
        if not (version := db.scalar(_in_use().filter_by(name=name, digest=digest).limit(1))):
            uri = suite_uri(settings.model_bucket, settings.installation, uuid.uuid4().hex)
            about = {"digest": digest, "cases": file.cases, "judge": file.judge, "uri": uri}
            db.add(version := SuiteVersionRow(suite=suite, expires_at=now() + _UPLOAD_TIME, **about))
    return version


def finish_adding(ledger: Ledger, version_id: int, *, is_named: bool) -> Suite:
    with ledger.writing() as db:
        version = db.get(SuiteVersionRow, version_id)
        if version is None or (version.expires_at and version.expires_at <= now()):
            raise RefusalError(409, "The suite was removed while it was being added.", "Add it again.")
        is_lasting = is_named or version.expires_at is None
        version.added_at, version.expires_at = now(), None if is_lasting else now() + _UNNAMED_LIFETIME
        return _described(version)


def visible_to(ledger: Ledger, user: str, settings: Settings) -> list[Suite]:
    """Those of a user and of the user's teams. Admins see all."""
    with ledger.reading() as db:
        rights = rights_of(db, user, settings)
        newest_last = reversed(db.scalars(_in_use().filter_by(expires_at=None)).all())
        by_name = {each.name: each for each in newest_last if rights.owns(each.suite.owner)}
        return [_described(by_name[name]) for name in sorted(by_name)]


def remove(ledger: Ledger, name: str, user: str, settings: Settings) -> Suite:
    """Has all of its versions expire now."""
    with ledger.writing() as db:
        removed = _described(require_own(db, name, rights_of(db, user, settings)))
        required = db.execute(select(EndpointRow.name, EndpointRow.evals).order_by(EndpointRow.name))
        if users := [endpoint for endpoint, rules in required if name in (rule.suite for rule in rules)]:
            message = f"The endpoint {list_first(users)} requires {name}."
            raise RefusalError(409, message, "Drop it there first, with `slipway evals drop`.")
        db.execute(update(SuiteVersionRow).filter_by(name=name).values(expires_at=now()))
    return removed


def expired(ledger: Ledger) -> list[SuiteVersionRow]:
    with ledger.reading() as db:
        return list(db.scalars(select(SuiteVersionRow).where(SuiteVersionRow.expires_at <= now())))


def forget(ledger: Ledger, version: SuiteVersionRow) -> None:
    """With its replies. Call it once its cases are gone from S3."""
    with ledger.writing_own_rows() as db:
        db.execute(delete(SuiteVersionRow).filter_by(id=version.id))


def _described(version: SuiteVersionRow) -> Suite:
    return Suite.model_validate(vars(version) | {"owner": version.suite.owner})
