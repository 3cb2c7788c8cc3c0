"""Commands for suites of your own tests."""

from pathlib import Path
from typing import Annotated, NoReturn

import typer

from slipway.cli.connection import Id, Wait, connect, follow
from slipway.cli.conventions import AsJson, MinScore, emit, exit_for, is_address, read_file
from slipway.cli.display import err, line, out
from slipway.cli.tables import show_evaluation, show_evaluations, show_suites
from slipway.core.errors import Code, SlipwayError
from slipway.core.text import printable
from slipway.evaluation.suites.cases import MAX_SUITE_BYTES, too_large
from slipway.evaluation.suites.junit import as_junit
from slipway.evaluation.suites.results import Evaluation, Suite

_Name = Annotated[str, typer.Argument(metavar="SUITE", help="A suite's name.")]
_Endpoint = Annotated[str, typer.Argument(help="An endpoint's name.")]
_Judge = Annotated[str | None, typer.Option(metavar="ID", help="The deployed submission that grades llm-rubric.")]
_MaxDrop = Annotated[
    float | None,
    typer.Option(min=0, max=1, help="A larger drop is `worse`. Default: 0.05, unless that could be chance."),
]


def _upload(name: str | None, file: Path, judge: str | None, team: str | None = None) -> Suite:
    if len(data := read_file(file, MAX_SUITE_BYTES)) > MAX_SUITE_BYTES:
        raise too_large()
    with connect() as client:
        added = client.add_suite(name, data, file.name, judge=judge, team=team)
    for warning in added.warnings:
        err.print(printable(warning), style="yellow")
    return added


def add(
    name: _Name,
    file: Annotated[
        Path, typer.Argument(exists=True, dir_okay=False, allow_dash=True, help="JSON Lines, JSON, YAML or CSV.")
    ],
    judge: _Judge = None,
    team: Annotated[str | None, typer.Option(help="The team that owns it.")] = None,
    as_json: AsJson = False,
) -> None:
    """Add a suite, or its next version, from OpenAI's fine-tuning format, promptfoo's tests or a spreadsheet.

    Example: `slipway evals add capitals examples/capitals.csv`
    """
    emit(_upload(name, file, judge, team), as_json, lambda added: show_suites([added]))


def list_suites(as_json: AsJson = False) -> None:
    """List your suites and your teams'. Admins see everyone's.

    Example: `slipway evals list`
    """
    with connect() as client:
        emit(client.suites(), as_json, show_suites)


def remove(name: _Name, as_json: AsJson = False) -> None:
    """Delete all versions of a suite, and the replies to them. Scores stay.

    Example: `slipway evals remove capitals`
    """
    with connect() as client:
        emit(client.remove_suite(name), as_json, lambda _: out.print(f"{name} is removed."))


def require(
    endpoint: _Endpoint,
    name: _Name,
    min_score: MinScore = None,
    max_drop: _MaxDrop = None,
    wait: Wait = False,
    as_json: AsJson = False,
) -> None:
    """Have every later submission pass a suite before it gets to an endpoint.

    Example: `slipway evals require chat capitals --min-score 0.8 --wait`
    """
    with connect() as client:
        run = client.require_suite(endpoint, name, min_score=min_score, max_drop=max_drop)
        follow(client, run, wait, as_json, lambda _: line("done", f"{endpoint} requires {name}", "bold green"))


def drop(endpoint: _Endpoint, name: _Name, wait: Wait = False, as_json: AsJson = False) -> None:
    """Stop requiring a suite at an endpoint. Its history records that.

    Example: `slipway evals drop chat capitals --wait`
    """
    with connect() as client:
        done = f"{endpoint} no longer requires {name}"
        follow(client, client.drop_suite(endpoint, name), wait, as_json, lambda _: line("done", done, "bold green"))


def show(submission_id: Id, as_json: AsJson = False) -> None:
    """Show a submission's latest score on each suite, and the first cases that flipped, with both replies.

    Example: `slipway evals show smollm2_v2`
    """
    with connect() as client:
        emit(client.evaluations(submission_id), as_json, show_evaluations)


def eval_(
    submission_id: Annotated[
        str, typer.Argument(metavar="ID", help="A submission's id, or the address from `try --serve`.")
    ],
    suite: Annotated[str, typer.Argument(help="A suite's name, or a file.")],
    against: Annotated[str | None, typer.Option(metavar="ID|ENDPOINT", help="What to compare it with.")] = None,
    min_score: MinScore = None,
    max_drop: _MaxDrop = None,
    judge: _Judge = None,
    junit: Annotated[Path | None, typer.Option(dir_okay=False, help="Also write JUnit XML to this file.")] = None,
    as_json: AsJson = False,
) -> None:
    """Run a suite on a deployed submission. It exits with 1 if the verdict is `worse`.

    Example: `slipway eval smollm2_v2 capitals --against chat --junit evals.xml`
    """
    if is_address(submission_id):
        if against or max_drop is not None or judge or junit:
            raise typer.BadParameter("At an address, the only option is --min-score.", param_hint="ID")
        _conclude(_run_locally(submission_id, suite, min_score), as_json)
    if junit and not junit.parent.is_dir():
        raise typer.BadParameter("Its folder does not exist.", param_hint="--junit")
    if suite == "-" or set(suite) & set("./"):  # No suite's name has those.
        if suite != "-" and not Path(suite).is_file():
            raise typer.BadParameter("There is no such file.", param_hint="SUITE")
        suite = _upload(None, Path(suite), judge).name
    elif judge:
        raise typer.BadParameter("A suite that was added has its own.", param_hint="--judge")
    with connect() as client:
        run = client.evaluate(submission_id, suite, against=against, min_score=min_score, max_drop=max_drop)
        err.print(f"Following the run {run.run_id}")
        failure = client.wait(run).report.failure
        if not (found := client.run_evaluations(run.run_id)):
            raise SlipwayError.of(
                failure or SlipwayError(Code.INTERNAL_ERROR, "The run gave no verdict.", "Read its log.")
            )
        if junit:
            junit.write_bytes(as_junit(found[0], client.cases(found[0])))
    _conclude(found[0], as_json)


def _run_locally(url: str, suite: str, min_score: float | None) -> Evaluation:
    from slipway.cli.local_model import TrialSuite, service_at

    if suite != "-" and not Path(suite).is_file():
        raise typer.BadParameter("At an address, it must be a file.", param_hint="SUITE")
    found = TrialSuite(Path(suite), min_score).run(service_at(url))
    assert found, "nothing stops it early"
    return found


def _conclude(evaluation: Evaluation, as_json: bool) -> NoReturn:
    emit(evaluation, as_json, show_evaluation)
    exit_for(worse.at("eval") if (worse := evaluation.failure) else None)
