"""How commands find Airflow or a running sandbox, connect to it, and follow a run."""

from __future__ import annotations

import os
from collections.abc import Callable
from importlib.util import find_spec
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from slipway.cli.conventions import emit, exit_for
from slipway.cli.display import err, out, progress, show_outcomes, show_report
from slipway.core.dags import DEPLOY_DAG, Started
from slipway.core.errors import Code, Owner, SlipwayError
from slipway.settings import ClientSettings

if TYPE_CHECKING:
    from slipway_sandbox.home import Home

if TYPE_CHECKING:
    from slipway.client import Client
    from slipway.reports.report import Report

_Found = TypeVar("_Found")
Id = Annotated[str, typer.Argument(metavar="ID", help="A submission's id.")]
IdOrRun = Annotated[str, typer.Argument(metavar="ID", help="A submission's id, or a run's.")]
Wait = Annotated[bool, typer.Option("--wait", help="Follow the run to its end, and print the report.")]


def running_sandbox() -> Home | None:
    if not find_spec("slipway_sandbox"):  # The drop-in has only plugins/.
        return None
    from slipway_sandbox.home import Home, is_free

    home = Home()
    return home if "airflow" in home.state.ports and not is_free(home.port("airflow")) else None


def adopt(defaults: dict[str, str]) -> None:
    os.environ.update({name: value for name, value in defaults.items() if not os.environ.get(name)})


def adopt_sandbox(prefixes: tuple[str, ...] = ("SLIPWAY_", "HF_")) -> None:
    """Take a running sandbox's address and settings, unless the user has named another Airflow."""
    if (home := running_sandbox()) and os.environ.get("SLIPWAY_AIRFLOW_URL") in (None, "", home.airflow_url):
        known = home.state.airflow_environment | home.exports()
        adopt({name: value for name, value in known.items() if name.startswith(prefixes)})


def connect() -> Client:
    from slipway.client import Client

    adopt_sandbox()
    settings = ClientSettings.load()
    if not settings.airflow_url:
        remedy = "Run `slipway up`, or set SLIPWAY_AIRFLOW_URL, SLIPWAY_AIRFLOW_USERNAME and SLIPWAY_AIRFLOW_PASSWORD."
        raise SlipwayError(Code.INTERNAL_ERROR, "No sandbox is running, and no Airflow is named.", remedy)
    password, token = (each and each.get_secret_value() for each in (settings.airflow_password, settings.airflow_token))
    return Client(settings.airflow_url, settings.airflow_username, password or None, token=token or None)


def follow(
    client: Client, run: Started, wait: bool, as_json: bool, show: Callable[[Report], None] | None = None
) -> None:
    """`show` says what a run that succeeded has done, in place of its report."""
    if not wait:
        emit(run, as_json, lambda _: out.print(f"Started. Follow it with: slipway status {run.run_id}"))
        return
    err.print(f"Following the run {run.run_id}")
    with progress() as on_progress:
        succeeded, report = client.wait(run, on_progress=on_progress if run.dag_id == DEPLOY_DAG else None)
    emit(report, as_json, (show if succeeded else None) or show_report)
    if not succeeded and not report.failure:
        raise typer.Exit(Owner.PLATFORM.exit_code)
    exit_for(None if succeeded else report.failure)


def follow_all(client: Client, runs: list[Started], wait: bool, as_json: bool) -> None:
    if not wait:
        emit(runs, as_json, lambda _: out.print(f"Started {len(runs)} runs. Follow them with: slipway runs"))
        return
    err.print(f"Following {len(runs)} runs")
    ended = [client.wait(run) for run in runs]
    emit([each.report for each in ended], as_json, show_outcomes)
    for succeeded, report in ended:
        if not succeeded:
            raise typer.Exit((report.failure.owner if report.failure else Owner.PLATFORM).exit_code)


def by_id_or_run(name: str, by_id: Callable[[str], _Found], by_run: Callable[[str], _Found]) -> _Found:
    try:
        return by_id(name)
    except SlipwayError as missing:
        if missing.code is not Code.INVALID_SUBMISSION:
            raise
        try:
            return by_run(name)
        except SlipwayError:
            raise missing from None
