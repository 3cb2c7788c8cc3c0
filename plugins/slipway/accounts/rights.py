"""Who may end, change or promote a submission, and whose quota and bill it goes to."""

from typing import Protocol

from slipway.core.refusals import NotAllowedError, not_yours
from slipway.core.text import printable, quote, shorten
from slipway.settings import Settings


class Submitted(Protocol):
    @property
    def id(self) -> str: ...

    @property
    def submitted_by(self) -> str | None: ...


def may_manage(user: str | None, submitter: str | None, settings: Settings) -> bool:
    return not settings.owners_only or (user is not None and user in (submitter, *settings.admins))


def require_may_manage(user: str | None, row: Submitted, settings: Settings) -> None:
    if not may_manage(user, row.submitted_by, settings):
        raise not_yours(row.id, row.submitted_by)


def may_charge_others(user: str | None, settings: Settings) -> bool:
    return user in (*settings.admins, *settings.portals)


def developer_to_charge(user: str | None, named: str | None, settings: Settings) -> str | None:
    own = user and printable(shorten(user, 200))
    if named in (None, own) or may_charge_others(user, settings):
        return named or own
    message = f"developer_uid is {quote(named)}, and {own or 'a run without a user'} may not charge another developer."
    remedy = "Remove it, or ask to be added to SLIPWAY_PORTALS."
    raise NotAllowedError(message, remedy, field="developer_uid")


def keeps_developer(user: str | None, row: Submitted, settings: Settings) -> bool:
    """Whether a resubmit is charged as the original was. Only a portal's or an admin's own submissions are."""
    return may_charge_others(user, settings) and row.submitted_by in (user, None)
