"""`slipway keys`."""

from typing import Annotated

import typer

from slipway.cli.connection import connect
from slipway.cli.conventions import AsJson, emit
from slipway.cli.display import err, out
from slipway.cli.tables import show_keys
from slipway.core.durations import parse_duration

_Name = Annotated[str, typer.Argument(help="The key's name.")]


def create(
    name: _Name,
    models: Annotated[
        list[str] | None, typer.Option("--model", help="An endpoint or a submission. Default: all that you own.")
    ] = None,
    requests_per_minute: Annotated[int | None, typer.Option(min=1, help="Default: no limit.")] = None,
    tokens_per_minute: Annotated[int | None, typer.Option(min=1, help="In and out. Default: no limit.")] = None,
    expires: Annotated[str | None, typer.Option(metavar="AGE", help="Such as 30d. Default: never.")] = None,
    as_json: AsJson = False,
) -> None:
    """Make a key for an app, and print it. It cannot be shown again.

    Example: `export OPENAI_API_KEY=$(slipway keys create my-app --model chat)`
    """
    try:
        parse_duration(expires or "1d")
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--expires") from None
    with connect() as client:
        made = client.create_key(
            name,
            models or (),
            requests_per_minute=requests_per_minute,
            tokens_per_minute=tokens_per_minute,
            expires=expires,
        )
    emit(made, as_json, lambda _: out.print(made.key))
    err.print("Keep this key now: it cannot be shown again.")


def list_(as_json: AsJson = False) -> None:
    """List your keys. Admins see everyone's.

    Example: `slipway keys list`
    """
    with connect() as client:
        emit(client.keys(), as_json, show_keys)


def revoke(
    name: _Name,
    owner: Annotated[str | None, typer.Option(help="For admins: whose key it is.")] = None,
    as_json: AsJson = False,
) -> None:
    """Revoke a key. It stops working within seconds.

    Example: `slipway keys revoke my-app`
    """
    with connect() as client:
        emit(client.revoke_key(name, owner=owner), as_json, lambda _: out.print(f"{name} is revoked."))
