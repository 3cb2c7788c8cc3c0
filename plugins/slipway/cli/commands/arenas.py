"""Commands for arenas."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from slipway.arenas.arena import Arena, Voters, as_csv
from slipway.cli.connection import connect
from slipway.cli.conventions import AsCsv, AsJson, confirm, emit, require_one_format
from slipway.cli.display import out
from slipway.cli.tables import show_arenas, show_leaderboard
from slipway.core.errors import ProblemKind
from slipway.core.text import printable

if TYPE_CHECKING:
    from slipway.client import Client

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
    voters: Annotated[
        Voters | None, typer.Option(help="Who may vote on its page. The owner's side includes its team and guests.")
    ] = None,
    min_battles: Annotated[int | None, typer.Option(min=1, help="No member is retired before this many.")] = None,
    max_battles: Annotated[int | None, typer.Option(min=1, help="The cap on a member's battles.")] = None,
    delete: Annotated[bool, typer.Option("--delete", help="Delete it and its votes. Its members stay.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask before rules that retire a member.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show an arena's rules, or set those that are given. Rules for a new name make an arena.

    Example: `slipway arena tuning --endpoint chat --guest grace`
    """
    given = {"voters": voters, "min_battles": min_battles, "max_battles": max_battles}
    rules: dict[str, Any] = {rule: value for rule, value in given.items() if value}
    rules |= {"guests": list(filter(None, guests))} if guests else {}
    rules |= {} if endpoint is None else {"endpoint": endpoint or None}
    if delete and rules:
        raise typer.BadParameter("An arena that is deleted needs no rules.", param_hint="--delete")
    with connect() as client:
        if delete:
            emit(client.delete_arena(name), as_json, lambda _: out.print(f"{name} is deleted."))
        else:
            found = _set_rules(client, name, rules, yes) if rules else client.arena(name)
            emit(found, as_json, lambda _: show_arenas([found]))


def _set_rules(client: "Client", name: str, rules: dict[str, Any], yes: bool) -> Arena:
    from slipway.client import ApiError

    try:
        return client.set_arena_rules(name, retire=yes, **rules)
    except ApiError as error:
        if error.kind is not ProblemKind.WRONG_STATE:
            raise
        confirm(printable(f"{error.message} Go ahead?"))
        return client.set_arena_rules(name, retire=True, **rules)


def leaderboard(name: _Name, csv: AsCsv = False, as_json: AsJson = False) -> None:
    """Show an arena's members, best first.

    Example: `slipway leaderboard tuning`
    """
    require_one_format(csv, as_json)
    with connect() as client:
        found = client.arena(name)
    emit(found.leaderboard, as_json, lambda rows: print(as_csv(rows), end="") if csv else show_leaderboard(found))
