"""Reads and validates submissions from files: one, several, or a folder of them."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from slipway.cli.conventions import print_json, read_file
from slipway.cli.display import out, show_validation
from slipway.core.errors import Code, SlipwayError
from slipway.core.findings import Finding, refusal
from slipway.core.text import printable
from slipway.hub.repo import is_folder
from slipway.submission.intake.parse import parse_file
from slipway.submission.intake.repo_names import REPO_FIELDS
from slipway.submission.intake.validate import Validation, unwrap_conf, validate
from slipway.submission.model import Policy

Fleet = Annotated[
    Path,
    typer.Argument(
        exists=True, allow_dash=True, help="A file of one or more submissions, or a folder of such; - for stdin."
    ),
]
_SUFFIXES = (".yaml", ".yml", ".json")


def validate_all(path: Path, policy: Policy) -> dict[str, Validation]:
    """By where each stands."""
    return dict(each for file in _files(path) for each in _validate_file(file, policy))


def with_conflicts(found: dict[str, Validation]) -> dict[str, Validation]:
    from slipway.client.declared import conflicts

    sound, checked = {place: each.submission for place, each in found.items() if each.submission}, found.copy()
    for number, finding in conflicts(list(sound.values())):
        before = checked[place := list(sound)[number]]
        checked[place] = Validation(errors=(*before.errors, finding), warnings=before.warnings)
    return checked


def conclude_all(found: dict[str, Validation], as_json: bool) -> NoReturn:
    if as_json:
        print_json({"ok": all(each.ok for each in found.values()), "submissions": found})
    for place, each in {} if as_json else found.items():
        out.print(printable(place), style="bold")
        show_validation(each)
    raise typer.Exit(
        max((Code(error.code).owner.exit_code for each in found.values() for error in each.errors), default=0)
    )


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    shown = (each for each in path.rglob("*") if not any(part[0] == "." for part in each.relative_to(path).parts))
    models = {each.parent for name in ("config.json", "adapter_config.json") for each in path.rglob(name)} - {path}
    shown = (each for each in shown if models.isdisjoint(each.parents))
    if not (files := sorted(each for each in shown if each.suffix.lower() in _SUFFIXES and each.is_file())):
        raise SlipwayError(
            Code.INVALID_SUBMISSION, f"{path} has no YAML or JSON file.", "Check that it is the right folder."
        )
    return files


def _validate_file(file: Path, policy: Policy) -> Iterator[tuple[str, Validation]]:
    try:
        parsed = parse_file(read_file(file))
    except SlipwayError as error:
        yield str(file), Validation(errors=(Finding.of(error),))
        return
    is_several = isinstance(parsed, list) and parsed
    for number, record in enumerate(parsed if isinstance(parsed, list) and is_several else [parsed], start=1):
        checked = validate(with_folders(record, file.parent), policy, is_folder=is_folder)
        yield f"{file}, number {number}" if is_several else str(file), checked


def read_submission(file: Path) -> dict[str, Any]:
    record = parse_file(read_file(file))
    if not isinstance(record, dict):
        raise refusal(validate(record, Policy()).errors)
    return record


def with_folders(record: Any, beside: Path = Path()) -> Any:
    """With the whole path of each repo that is a folder. It is looked for from here, and then from `beside`."""
    if not isinstance(conf := unwrap_conf(record), dict):
        return record
    typed = {name: conf[name].strip() for name in REPO_FIELDS if isinstance(conf.get(name), str) and conf[name].strip()}
    found = {name: next(filter(is_folder, (text, str(beside / text))), None) for name, text in typed.items()}
    return conf | {name: str(Path(folder).expanduser().absolute()) for name, folder in found.items() if folder}


def read_argument(given: str) -> dict[str, Any]:
    """A submission's file, or only its folder or repo."""
    if given == "-" or Path(given).is_file():
        return dict(with_folders(read_submission(Path(given)), Path(given).parent))
    if not is_folder(given) and (
        "/" not in given or given[0] in "./~" or Path(given).suffix.lower() in (*_SUFFIXES, ".txt")
    ):
        message = f"There is no file or folder {printable(given)}. For a repo, give owner/name."
        raise typer.BadParameter(message, param_hint="FILE")
    return dict(with_folders({"model_repo": given}))
