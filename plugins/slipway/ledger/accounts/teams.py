"""Teams, and the rights that follow from being in one."""

from collections import defaultdict
from collections.abc import Collection

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from slipway.accounts.rights import Rights, Team, team_owner
from slipway.core.errors import RefusalError
from slipway.ledger.database import Ledger
from slipway.ledger.tables import TeamMemberRow
from slipway.settings import Settings


def rights_of(db: Session, user: str | None, settings: Settings) -> Rights:
    teams = db.scalars(select(TeamMemberRow.team).filter_by(user_name=user))
    owners, is_admin = frozenset([user, *map(team_owner, teams)] if user else []), user in settings.admins
    return Rights(user, owners, is_admin, manages_all=is_admin or not settings.owners_only)


def read_rights(ledger: Ledger, user: str | None, settings: Settings) -> Rights:
    with ledger.reading() as db:
        return rights_of(db, user, settings)


def owner_for(db: Session, rights: Rights, team: str | None) -> str | None:
    """The owner of something new: the team if one is named, and otherwise the user."""
    if team is None:
        return rights.user
    if not team_exists(db, team):
        raise RefusalError(403, f"There is no team {team}.", "Check it with `slipway teams list`.", field="team")
    if not rights.owns(team_owner(team)):
        raise RefusalError(403, f"You are not in the team {team}.", "Ask one of its members to add you.", field="team")
    return team_owner(team)


def team_exists(db: Session, name: str) -> bool:
    return db.scalar(select(TeamMemberRow.team).filter_by(team=name).limit(1)) is not None


def set_members(ledger: Ledger, name: str, members: Collection[str], user: str, settings: Settings) -> Team:
    with ledger.writing() as db:
        rights = rights_of(db, user, settings)
        if team_exists(db, name):
            owner_for(db, rights, name)
        elif not rights.is_admin:
            message = f"There is no team {name}. Only an admin may make one, since a team has a quota of its own."
            raise RefusalError(403, message, "Ask one of Slipway's admins.")
        db.execute(delete(TeamMemberRow).filter_by(team=name))
        db.add_all(TeamMemberRow(team=name, user_name=member) for member in set(members))
    return Team(name=name, members=tuple(sorted(set(members))))


def list_teams(ledger: Ledger) -> list[Team]:
    members = defaultdict(list)
    with ledger.reading() as db:
        for row in db.scalars(select(TeamMemberRow).order_by(TeamMemberRow.team, TeamMemberRow.user_name)):
            members[row.team].append(row.user_name)
    return [Team(name=name, members=tuple(users)) for name, users in members.items()]
