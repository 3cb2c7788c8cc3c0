"""What every command shares: `--json`, exit codes and files."""

import functools
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from slipway.core.errors import Code, Failure, ProblemKind, SlipwayError
from slipway.core.text import printable
from slipway.submission.intake.limits import MAX_BYTES

AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON value on stdout, and all else on stderr.")]
AsCsv = Annotated[bool, typer.Option("--csv", help="Print CSV, for a spreadsheet.")]
MinScore = Annotated[float | None, typer.Option(min=0, max=1, help="A score under this is `worse`.")]
File = Annotated[
    Path,
    typer.Argument(exists=True, dir_okay=False, allow_dash=True, help="JSON, YAML or a copied record; - for stdin."),
]


def guarded(command: Callable[..., None]) -> Callable[..., None]:
    """Makes a command print an expected error's cause and remedy, and exit with the code for whose fault it is."""

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        try:
            command(**arguments)
        except ModuleNotFoundError as error:
            remedy = "Install the extra that it needs: `sandbox` covers every command."
            cause = SlipwayError(Code.INTERNAL_ERROR, f"This command needs {error.name}.", remedy)
        except SlipwayError as error:
            cause = error
        else:
            return
        print(printable(f"{_label(cause)}: {cause}"), file=sys.stderr)
        if arguments["as_json"]:
            print_json({"ok": False, "failure": cause.at(command.__name__.rstrip("_"))})
        raise typer.Exit(cause.code.owner.exit_code)

    return run


def _label(error: SlipwayError) -> str:
    from slipway.client import ApiError

    return ProblemKind.NOT_ALLOWED if isinstance(error, ApiError) and error.is_about_access else error.code


def print_json(value: BaseModel | dict[str, Any] | list[Any]) -> None:
    # In ASCII, so that no character can drive a terminal.
    print(json.dumps(to_jsonable_python(value), indent=2))


def emit(value: Any, as_json: bool, show: Callable[[Any], None]) -> None:
    (print_json if as_json else show)(value)


def require_one_format(as_csv: bool, as_json: bool) -> None:
    if as_csv and as_json:
        raise typer.BadParameter("Choose this or --json.", param_hint="--csv")


def exit_for(failure: Failure | None) -> NoReturn:
    raise typer.Exit(failure.owner.exit_code if failure else 0)


def is_address(given: str) -> bool:
    return given.startswith(("http://", "https://"))


def read_file(path: Path, most: int = MAX_BYTES) -> bytes:
    """Reads at most one byte past the size limit."""
    if str(path) == "-":
        return sys.stdin.buffer.read(most + 1)
    with path.open("rb") as file:
        return file.read(most + 1)


def confirm(question: str) -> None:
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    if not (answer := sys.stdin.readline()):
        raise typer.BadParameter("Nobody answered, so nothing was ended. Give this to go ahead.", param_hint="--yes")
    if answer.strip().lower() not in ("y", "yes"):
        raise typer.Abort
