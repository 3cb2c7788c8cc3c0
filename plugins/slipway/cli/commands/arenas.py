"""Commands for arenas."""

from typing import Annotated, Any

import typer

from slipway.arenas.arena import as_csv
from slipway.cli.connection import connect
from slipway.cli.conventions import AsCsv, AsJson, emit, require_one_format
from slipway.cli.tables import show_arenas, show_leaderboard

_Name = Annotated[str, typer.Argument(metavar="ARENA", help="An arena's name.")]


def arenas(as_json: AsJson = False) -> None:
    """List the arenas.

    Example: `slipway arenas`
    """
    with connect() as client:
        emit(client.arenas(), as_json, show_arenas)


def arena(
    name: _Name,
    guests: Annotated[
        list[str] | None, typer.Option("--guest", metavar="USER", help='Each other user who may join; "" for none.')
    ] = None,
    endpoint: Annotated[str | None, typer.Option(help='A clear winner goes there as a canary; "" for none.')] = None,
    max_battles: Annotated[int | None, typer.Option(min=1, help="The cap on a member's battles.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show an arena's rules, or set those that are given. Rules for a new name make an arena.

    Example: `slipway arena tuning --endpoint chat --guest grace`
    """
    rules: dict[str, Any] = {"max_battles": max_battles} if max_battles else {}
    rules |= {"guests": list(filter(None, guests))} if guests else {}
    rules |= {} if endpoint is None else {"endpoint": endpoint or None}
    with connect() as client:
        found = client.set_arena_rules(name, **rules) if rules else client.arena(name)
    emit(found, as_json, lambda _: show_arenas([found]))


def leaderboard(name: _Name, csv: AsCsv = False, as_json: AsJson = False) -> None:
    """Show an arena's members, best first.

    Example: `slipway leaderboard tuning`
    """
    require_one_format(csv, as_json)
    with connect() as client:
        found = client.arena(name)
    emit(found.leaderboard, as_json, lambda rows: print(as_csv(rows), end="") if csv else show_leaderboard(found))
