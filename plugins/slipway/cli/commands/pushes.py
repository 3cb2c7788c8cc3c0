"""Commands that send a trainer's folder to the platform, and list what was sent."""

from typing import Annotated

import typer

from slipway.cli.connection import connect
from slipway.cli.conventions import AsJson, emit
from slipway.cli.display import out, push_progress
from slipway.cli.tables import show_pushes


def push(
    folder: Annotated[str, typer.Argument(help="A model or a LoRA adapter, as its trainer saved it.")],
    team: Annotated[str | None, typer.Option(help="The team that owns it.")] = None,
    as_json: AsJson = False,
) -> None:
    """Check a folder, send what a build needs of it, and print its `model_repo`. `submit` does this for a folder too.

    Example: `slipway push ./out`
    """
    with connect() as client, push_progress() as on_progress:
        address = client.push(folder, team=team, on_progress=on_progress)
    emit({"model_repo": address}, as_json, lambda _: out.print(address))


def pushes(
    remove: Annotated[
        str | None, typer.Option(metavar="NAME", help="Delete those of this name that no submission needs.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List your pushes and your teams', or remove some.

    Example: `slipway pushes`
    """
    with connect() as client:
        if remove:
            emit(client.remove_pushes(remove), as_json, lambda gone: out.print(f"Removed {len(gone)}."))
        else:
            emit(client.pushes(), as_json, show_pushes)
