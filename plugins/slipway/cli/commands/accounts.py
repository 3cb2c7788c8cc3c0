"""Commands for accounts: keys, Hub tokens, teams and usage."""

import getpass
import sys
from datetime import datetime
from typing import Annotated

import typer

from slipway.accounts.keys import read_expiry
from slipway.accounts.sources import HubToken
from slipway.accounts.usage import Period, as_csv, tokens_as_csv
from slipway.cli.connection import connect
from slipway.cli.conventions import AsCsv, AsJson, emit, require_one_format
from slipway.cli.display import err, line, out
from slipway.cli.tables import (
    show_keys,
    show_teams,
    show_token_usage,
    show_transfer,
    show_usage,
)
from slipway.core.text import printable
from slipway.submission.intake.parse import decode

_Name = Annotated[str, typer.Argument(help="The key's name.")]
_DAY = ["%Y-%m-%d"]


def _show_hub_token(token: HubToken) -> None:
    said = {True: f"It works, as {token.account}.", False: "The Hub refuses it."}
    unsure = "It is set, but the Hub did not say whether it works."
    line("token", "None is set." if not token.is_set else unsure if token.works is None else said[token.works])


def set_hub_token(as_json: AsJson = False) -> None:
    """Set the token with which your private and gated repos are read. It is asked for, or read from stdin.

    Example: `printenv HF_TOKEN | slipway hub-token set`
    """
    token = getpass.getpass("Token: ") if sys.stdin.isatty() else decode(sys.stdin.buffer.read(4096))
    with connect() as client:
        emit(client.set_hub_token(token), as_json, _show_hub_token)


def check_hub_token(as_json: AsJson = False) -> None:
    """Ask the Hub whether your token works. It exits with 1 unless the Hub says so.

    Example: `slipway hub-token check`
    """
    with connect() as client:
        emit(token := client.hub_token(), as_json, _show_hub_token)
    raise typer.Exit(int(not token.works))


def remove_hub_token(as_json: AsJson = False) -> None:
    """Remove your token. What is deployed goes on serving.

    Example: `slipway hub-token remove`
    """
    with connect() as client:
        emit(client.remove_hub_token(), as_json, _show_hub_token)


def create_key(
    name: _Name,
    models: Annotated[
        list[str] | None, typer.Option("--model", help="An endpoint or a submission. Default: all that you own.")
    ] = None,
    requests_per_minute: Annotated[int | None, typer.Option(min=1, help="Default: no limit.")] = None,
    tokens_per_minute: Annotated[int | None, typer.Option(min=1, help="In and out. Default: no limit.")] = None,
    expires: Annotated[str | None, typer.Option(metavar="AGE", help="Such as 30d. Default: never.")] = None,
    team: Annotated[str | None, typer.Option(help="The team that owns it. Default: it is yours.")] = None,
    as_json: AsJson = False,
) -> None:
    """Make a key for an app, and print it. It cannot be shown again.

    Example: `export OPENAI_API_KEY=$(slipway keys create my-app --model chat)`
    """
    try:
        read_expiry(expires)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--expires") from None
    with connect() as client:
        made = client.create_key(
            name,
            models or (),
            requests_per_minute=requests_per_minute,
            tokens_per_minute=tokens_per_minute,
            expires=expires,
            team=team,
        )
    emit(made, as_json, lambda _: out.print(made.key))
    for warning in made.warnings:
        err.print(printable(warning), style="yellow")
    err.print("Keep this key now: it cannot be shown again.")


def list_keys(as_json: AsJson = False) -> None:
    """List your keys and your teams'. Admins see everyone's.

    Example: `slipway keys list`
    """
    with connect() as client:
        emit(client.keys(), as_json, show_keys)


def revoke_key(
    name: _Name,
    owner: Annotated[str | None, typer.Option(help="If it is not yours: its owner, as `keys list` shows it.")] = None,
    as_json: AsJson = False,
) -> None:
    """Revoke a key. It stops working within seconds.

    Example: `slipway keys revoke my-app`
    """
    with connect() as client:
        emit(client.revoke_key(name, owner=owner), as_json, lambda _: out.print(f"{name} is revoked."))


def set_team(
    name: Annotated[str, typer.Argument(help="The team's name.")],
    users: Annotated[list[str], typer.Argument(metavar="USER...", help="Airflow users. They replace its members.")],
    as_json: AsJson = False,
) -> None:
    """Set who is in a team. Its members and the admins may. Only an admin may make a new one.

    Example: `slipway teams set search ada grace`
    """
    with connect() as client:
        emit(client.set_team(name, users), as_json, lambda team: show_teams([team]))


def list_teams(as_json: AsJson = False) -> None:
    """List the teams, with their members.

    Example: `slipway teams list`
    """
    with connect() as client:
        emit(client.teams(), as_json, show_teams)


def transfer(
    from_owner: Annotated[str, typer.Option("--from", metavar="OWNER", help="A user or a team.")],
    to_owner: Annotated[str, typer.Option("--to", metavar="OWNER", help="A user or a team, who pays from now on.")],
    as_json: AsJson = False,
) -> None:
    """Move all of an owner's submissions, endpoints, arenas, suites, pushes and keys to another.

    If a team and a user have the same name, it means the team. Write `user:NAME` for the user.

    Example: `slipway transfer --from ada --to search`
    """
    with connect() as client:
        emit(client.transfer(from_owner, to_owner), as_json, show_transfer)


def usage(
    since: Annotated[datetime | None, typer.Option(formats=_DAY, help="The first day. Default: the month's.")] = None,
    until: Annotated[datetime | None, typer.Option(formats=_DAY, help="The last day. Default: today.")] = None,
    period: Annotated[Period, typer.Option(help="What each row adds up, in UTC.")] = Period.MONTH,
    developer: Annotated[str | None, typer.Option(help="Only this developer's.")] = None,
    tokens: Annotated[bool, typer.Option("--tokens", help="Requests and tokens by key and model.")] = False,
    csv: AsCsv = False,
    as_json: AsJson = False,
) -> None:
    """Show GPU time by developer, failed runs included. Or tokens by key.

    Example: `slipway usage --since 2026-01-01 --period week --csv`
    """
    require_one_format(csv, as_json)
    first, last = (day.date() if day else None for day in (since, until))
    with connect() as client:
        if tokens:
            counts = client.token_usage(since=first, until=last, period=period, developer=developer)
            emit(counts, as_json, (lambda _: print(tokens_as_csv(counts), end="")) if csv else show_token_usage)
        else:
            rows = client.usage(since=first, until=last, period=period, developer=developer)
            emit(rows, as_json, (lambda _: print(as_csv(rows), end="")) if csv else show_usage)
