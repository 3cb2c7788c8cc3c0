"""The routes for arenas: their rules, their leaderboards, and battles for those who are logged in."""

import asyncio
import random
from typing import Annotated, Literal

from fastapi import APIRouter, Body, Response

from slipway.arenas.arena import Arena, ArenaSummary, Battle, Rules, Standing, Winner, as_csv
from slipway.arenas.pairing import draw
from slipway.chat.protocol import Conversation
from slipway.core.dags import DEPLOY_DAG
from slipway.ledger.arenas import arena_queries, battles, joining
from slipway.provider.hooks import PlatformHook
from slipway.submission.model import ArenaName
from slipway.web.access import Platform, may_trigger
from slipway.web.airflow_api import Airflow
from slipway.web.api import chat, chat_rights
from slipway.web.downloads import MAY_BE_CSV, csv_download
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


@router.post("/arenas/{name}", dependencies=[may_trigger(DEPLOY_DAG)])
@in_own_thread
def set_rules(name: ArenaName, rules: Rules, platform: Platform, airflow: Airflow) -> Arena:
    """Rules that are left out stay as they are. A new name makes an arena, which is yours."""
    joining.set_rules(platform.ledger, name, rules, airflow.user_name, platform.settings)
    return arena_queries.describe(platform.ledger, name)


@router.get("/arenas/{name}/leaderboard", response_model=list[Standing], responses=MAY_BE_CSV)
@in_own_thread
def leaderboard(name: str, platform: Platform, format: Literal["json", "csv"] = "json") -> list[Standing] | Response:
    """Best first."""
    rows = list(arena_queries.describe(platform.ledger, name).leaderboard)
    return rows if format == "json" else csv_download(as_csv(rows), f"slipway-{name}.csv")


@router.post("/arenas/{name}/battles")
async def battle(name: str, conversation: Conversation, platform: Platform, airflow: Airflow) -> Battle:
    """Two members' replies, with nothing that tells their makers. You must be able to read every member."""
    pair = await in_own_thread(_draw_pair)(platform, name, airflow.user_name)
    a, b = (
        {"role": "assistant", "content": each.model_output}
        for each in await asyncio.gather(*(chat.ask(model, conversation) for model in pair))
    )
    first, second = (model.row.id for model in pair)
    battle_id = await in_own_thread(battles.record)(platform.ledger, name, first, second, _voter(airflow.user_name))
    return Battle(id=battle_id, a=a, b=b)


@router.post("/battles/{battle_id}/vote", status_code=204)
@in_own_thread
def vote(battle_id: str, winner: Annotated[Winner, Body(embed=True)], platform: Platform, airflow: Airflow) -> None:
    """Once, for a battle of your own."""
    battles.vote(platform.ledger, battle_id, _voter(airflow.user_name), winner)


def _draw_pair(platform: PlatformHook, name: str, user: str) -> list[chat.Callee]:
    with platform.ledger.reading() as db:
        arena_queries.require_arena(db, name)
        battling = [each for each in arena_queries.entrants_of(db, name) if each.is_battling]
    for each in battling:
        chat_rights.require_may_chat(platform, each.submission, user)
    pair = draw({each.submission_id: (each.points, each.error) for each in battling}, random.SystemRandom())
    return [chat.callee(platform, member, user) for member in pair]


def _voter(user: str) -> str:
    return f"user {user}"
