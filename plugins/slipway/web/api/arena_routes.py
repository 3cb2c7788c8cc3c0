"""The routes for arenas: their rules, their leaderboards, and battles for those who are logged in."""

from typing import Annotated, Literal

from fastapi import APIRouter, Body, Response
from pydantic import Field

from slipway.arenas.arena import Arena, ArenaSummary, Battle, Opponents, Rules, Standing, Winner, as_csv, may_vote
from slipway.chat.messages import Chat
from slipway.chat.protocol import Conversation
from slipway.core.dags import DEPLOY_DAG
from slipway.core.errors import RefusalError
from slipway.ledger.accounts.teams import read_rights
from slipway.ledger.arenas import arena_queries, arenas, battles
from slipway.ledger.tables import ArenaRow
from slipway.provider.hooks import PlatformHook
from slipway.submission.model import ArenaName
from slipway.web.access import Platform, audit, may_trigger
from slipway.web.airflow_api import Airflow
from slipway.web.api import chat
from slipway.web.parameters import MAY_BE_CSV, csv_download
from slipway.web.readers import require_may_read
from slipway.web.threads import in_own_thread

router = APIRouter()


@router.get("/arenas")
@in_own_thread
def list_arenas(platform: Platform) -> list[ArenaSummary]:
    return arena_queries.list_arenas(platform.ledger)


@router.get("/arenas/{name}")
@in_own_thread
def arena(name: str, platform: Platform) -> Arena:
    return arena_queries.describe(platform.ledger, name)


class RulesChange(Rules):
    retire: bool = Field(False, description="Go ahead even if they retire a member on the votes that it has.")


@router.post("/arenas/{name}", dependencies=[may_trigger(DEPLOY_DAG)])
@in_own_thread
def set_rules(name: ArenaName, change: RulesChange, platform: Platform, airflow: Airflow) -> Arena:
    """Rules that are left out stay as they are. A new name makes an arena, which is yours."""
    given = change.model_dump(exclude_unset=True, exclude={"retire"})
    arenas.set_rules(platform.ledger, name, Rules(**given), airflow.user_name, platform.settings, retire=change.retire)
    audit(airflow.user_name, "set_arena_rules", arena=name, **given)
    return arena_queries.describe(platform.ledger, name)


@router.delete("/arenas/{name}", dependencies=[may_trigger(DEPLOY_DAG)])
@in_own_thread
def delete_arena(name: str, platform: Platform, airflow: Airflow) -> Arena:
    """With its votes. Its members stay as they are. Returns it as it was."""
    before = arena_queries.describe(platform.ledger, name)
    arenas.delete_arena(platform.ledger, name, airflow.user_name, platform.settings)
    audit(airflow.user_name, "delete_arena", arena=name)
    return before


@router.get("/arenas/{name}/leaderboard", response_model=list[Standing], responses=MAY_BE_CSV)
@in_own_thread
def leaderboard(name: str, platform: Platform, format: Literal["json", "csv"] = "json") -> list[Standing] | Response:
    """Best first."""
    rows = list(arena_queries.describe(platform.ledger, name).leaderboard)
    return rows if format == "json" else csv_download(as_csv(rows), f"slipway-{name}.csv")


@router.post("/arenas/{name}/battles")
async def battle(name: str, conversation: Conversation, platform: Platform, airflow: Airflow) -> Battle:
    """Two members' replies, with nothing that tells their makers. You must be able to read every member."""
    found = await in_own_thread(_arena_for)(platform, name, airflow.user_name)
    messages = [
        {"role": "system" if each.role == "scene" else each.role, "content": each.text}
        for each in Chat.of(conversation).messages
        if each.text
    ]
    body = {"model": name, "messages": messages, "truncation": "auto"}
    return Battle.model_validate_json(await chat.call_arena(found, "battles", body))


@router.post("/battles/{battle_id}/vote", status_code=204)
async def vote(
    battle_id: str, winner: Annotated[Winner, Body(embed=True)], platform: Platform, airflow: Airflow
) -> None:
    """Once, for a battle of your own."""
    found = await in_own_thread(battles.arena_of)(platform.ledger, battle_id)
    voter = await in_own_thread(_voter_in)(platform, found, airflow.user_name)
    await chat.call_arena(voter, "feedback", {"id": battle_id, "winner": winner})


@router.get("/battles/{battle_id}")
@in_own_thread
def opponents(battle_id: str, platform: Platform) -> Opponents:
    """Who gave each reply, once the battle has its vote."""
    return battles.opponents(platform.ledger, battle_id)


def _arena_for(platform: PlatformHook, name: str, user: str) -> chat.Callee:
    with platform.ledger.reading() as db:
        found = arena_queries.require_arena(db, name)
        battling = [each.submission for each in arena_queries.entrants_of(db, name) if each.is_battling]
    voter = _voter_in(platform, found, user)
    for row in battling:
        require_may_read(platform, row, user)
    return voter


def _voter_in(platform: PlatformHook, found: ArenaRow, user: str) -> chat.Callee:
    if not may_vote(read_rights(platform.ledger, user, platform.settings), found.owner, found.rules):
        message = f"In {found.name}, only the votes of {found.owner} and its guests count."
        raise RefusalError(403, message, f"Ask to be a guest, or for `slipway arena {found.name} --voters anyone`.")
    return chat.Callee.of(platform, found.name, user)
