"""Commands that run the sandbox, and that check or migrate an installation."""

import os
import shlex
import sys
from contextlib import redirect_stdout
from typing import Annotated

import typer

from slipway.cli.connection import adopt_sandbox, running_sandbox
from slipway.cli.conventions import AsJson, emit, print_json
from slipway.cli.display import line, out
from slipway.core.errors import Owner
from slipway.settings import Settings

_PRODUCTION = "Set Airflow up as deploy/helm/values.yaml does: Celery, the FAB auth manager and a path prefix."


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
    """Create or upgrade the ledger's tables, and store the settings that the gateway follows. Safe to repeat.

    Example: `kubectl exec -n airflow airflow-worker-0 -- slipway migrate`
    """
    _use_airflows_connections()
    with redirect_stdout(sys.stderr):
        from slipway.ledger.serving.routing_queries import publish_config
        from slipway.provider.hooks import PlatformHook

        (hook := PlatformHook()).ledger.migrate(hook.settings)
        publish_config(hook.ledger, hook.settings)
    emit({"ok": True}, as_json, lambda _: out.print("The ledger is up to date."))


def up(
    as_json: AsJson = False, production: Annotated[bool, typer.Option("--production", help=_PRODUCTION)] = False
) -> None:
    """Install and start the sandbox: Airflow, Postgres, MinIO and a Kubernetes API, all on 127.0.0.1.

    `SLIPWAY_*` settings apply when it starts. Example: `SLIPWAY_MAX_LATENCY_S=20 slipway up`
    """
    from slipway_sandbox.home import Home
    from slipway_sandbox.sandbox import Sandbox

    Sandbox(home := Home()).up(production=production)
    if as_json:
        print_json(home.exports())
        return
    line("Airflow", f"{home.airflow_url}  (user admin, password {home.secret('airflow_admin')})", "bold green")
    line("gateway", f"{home.url('gateway')}/v1  (for a key: slipway keys create NAME)", "bold green")
    line("next", 'slipway submit FILE --wait; for kubectl and S3, eval "$(slipway env)"')


def down(as_json: AsJson = False) -> None:
    """Stop the sandbox. Its data stays in `SLIPWAY_HOME`, and its services come back with `slipway up`.

    Example: `slipway down`
    """
    from slipway_sandbox.home import Home
    from slipway_sandbox.sandbox import Sandbox

    Sandbox(Home()).down()
    emit({"ok": True}, as_json, lambda _: out.print("The sandbox is down."))


def env(as_json: AsJson = False) -> None:
    """Print the sandbox's addresses and credentials for a shell, with kubectl on the PATH.

    Example: `eval "$(slipway env)" && kubectl get inferenceservices`
    """
    from slipway_sandbox.home import SandboxError
    from slipway_sandbox.installer import PREFIX

    if not (home := running_sandbox()):
        raise SandboxError("No sandbox is running.", "Run `slipway up`.")
    if as_json:
        print_json(home.exports())
        return
    for name, value in home.exports().items():
        print(f"export {name}={shlex.quote(value)}")
    print(f'export PATH="$PATH":{shlex.quote(str(PREFIX / "bin"))}')
