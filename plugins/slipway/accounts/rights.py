"""Who owns what, who may change it, and whose quota and bill it goes to.

An owner is an Airflow user's name, or `team:` and a team's name.
"""

from typing import NamedTuple

from slipway.core.errors import RefusalError
from slipway.core.frozen import Frozen
from slipway.core.text import printable, quote, shorten
from slipway.settings import Settings

TEAM_PREFIX = "team:"


class Team(Frozen):
    name: str
    members: tuple[str, ...]


class Transfer(Frozen):
    """The names of what has changed hands."""

    from_owner: str
    to_owner: str
    submissions: tuple[str, ...]
    endpoints: tuple[str, ...]
    arenas: tuple[str, ...]
    suites: tuple[str, ...]
    keys: tuple[str, ...]
    pushes: tuple[str, ...] = ()


class Rights(NamedTuple):
    """Of one user. A run that a schedule started has none."""

    user: str | None
    owners: frozenset[str]
    """The user, and the teams that the user is in."""
    is_admin: bool
    manages_all: bool
    """An admin does, and so does everyone if `SLIPWAY_OWNERS_ONLY` is off."""

    def owns(self, owner: str | None) -> bool:
        """An admin counts as an owner of everything."""
        return self.is_admin or owner in self.owners

    def may_manage(self, owner: str | None) -> bool:
        return self.manages_all or owner in self.owners

    def require_may_manage(self, what: str, owner: str | None, field: str | None = None) -> None:
        if not self.may_manage(owner):
            whose = f"{what} belongs to {owner}" if owner else f"{what} has no known owner"
            remedy = "Ask its owner, or one of Slipway's admins."
            raise RefusalError(403, f"{whose}, so you may not change it.", remedy, field)


def team_owner(team: str) -> str:
    return TEAM_PREFIX + team


def team_of(owner: str | None) -> str | None:
    return owner.removeprefix(TEAM_PREFIX) if owner and owner.startswith(TEAM_PREFIX) else None


def may_charge_others(user: str | None, settings: Settings) -> bool:
    return user in (*settings.admins, *settings.portals)


def own_developer(owner: str | None) -> str | None:
    """The `developer_uid` of an owner's own quota and bill."""
    return owner and printable(shorten(owner, 200))


def developer_to_charge(user: str | None, owner: str | None, named: str | None, settings: Settings) -> str | None:
    """The owner pays, since whoever may scale a submission must not spend someone else's quota."""
    own = own_developer(owner)
    if named in (None, own) or may_charge_others(user, settings):
        return named or own
    message = f"developer_uid is {quote(named)}, and {own or 'a run without a user'} may not charge another developer."
    remedy = "Remove it, or ask to be added to SLIPWAY_PORTALS."
    raise RefusalError(403, message, remedy, field="developer_uid")


def keeps_developer(user: str | None, submitter: str | None, settings: Settings) -> bool:
    """Whether a resubmit is charged as the original was. Only a portal's or an admin's own submissions are."""
    return may_charge_others(user, settings) and submitter in (user, None)
