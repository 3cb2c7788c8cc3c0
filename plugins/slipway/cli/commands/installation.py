"""Commands that work on an installation, through Airflow's connections."""

import os
import sys
from contextlib import redirect_stdout
from typing import Annotated

import typer

from slipway.cli.conventions import AsJson, emit, print_json
from slipway.cli.display import line, out
from slipway.cli.environment import adopt_sandbox
from slipway.core.errors import Owner
from slipway.settings import Settings


def _use_airflows_connections() -> None:
    adopt_sandbox(("SLIPWAY_", "HF_", "AIRFLOW_"))
    # As Airflow's own command does. Without it, connections in Airflow's database are not found.
    os.environ["_AIRFLOW_PROCESS_CONTEXT"] = "server"
    os.environ["AIRFLOW__LOGGING__LOGGING_LEVEL"] = "ERROR"


def doctor(
    image_timeout: Annotated[float, typer.Option(help="Seconds to wait for each image to be pulled.")] = 600,
    as_json: AsJson = False,
) -> None:
    """Check an installation. Run it where Airflow's workers run, with their settings.

    Example: `kubectl exec -n airflow airflow-worker-0 -- slipway doctor`
    """
    _use_airflows_connections()
    with redirect_stdout(sys.stderr):  # Airflow logs to stdout.
        from slipway.provider.platform.doctor import find_risks, run_checks

        checks = list(run_checks(image_timeout))
    warnings = list(find_risks(Settings.load()))
    ok = all(check.ok for check in checks)
    if as_json:
        print_json({"ok": ok, "checks": checks, "warnings": warnings})
    for check in () if as_json else checks:
        text = f"{check.name}: {check.message} {check.remedy or ''}"
        line("ok" if check.ok else "failed", text, "green" if check.ok else "bold red")
    for warning in () if as_json else warnings:
        line("warning", warning.message, "yellow")
    raise typer.Exit(0 if ok else Owner.PLATFORM.exit_code)


def migrate(as_json: AsJson = False) -> None:
    """Create or upgrade the ledger's tables, through Airflow's connection. Safe to repeat.

    Example: `kubectl exec -n airflow airflow-worker-0 -- slipway migrate`
    """
    _use_airflows_connections()
    with redirect_stdout(sys.stderr):
        from slipway.provider.hooks import PlatformHook

        PlatformHook().ledger.migrate(Settings.load())
    emit({"ok": True}, as_json, lambda _: out.print("The ledger is up to date."))
