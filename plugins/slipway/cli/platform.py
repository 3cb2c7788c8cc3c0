"""Commands for whoever runs the sandbox or an installation."""

import os
import shlex
import sys
from contextlib import redirect_stdout
from typing import Annotated

import typer

from slipway.cli.display import line, out
from slipway.cli.running import AsJson, adopt_sandbox, emit, print_json, running_sandbox
from slipway.core.errors import Owner
from slipway_sandbox.home import Home, SandboxError


def up(as_json: AsJson = False) -> None:
    """Install and start the sandbox: Airflow, Postgres, MinIO and a Kubernetes API, all on 127.0.0.1.

    `SLIPWAY_*` settings apply when it starts. Example: `SLIPWAY_MAX_LATENCY_S=20 slipway up`
    """
    from slipway_sandbox.sandbox import Sandbox

    Sandbox(home := Home()).up()
    if as_json:
        print_json(home.exports())
        return
    line("Airflow", f"{home.url('airflow')}  (user admin, password {home.secret('airflow_admin')})", "bold green")
    line("next", 'slipway submit FILE --wait; for kubectl and S3, eval "$(slipway env)"')


def down(as_json: AsJson = False) -> None:
    """Stop the sandbox. Its data stays in `SLIPWAY_HOME`, and its services come back with `slipway up`.

    Example: `slipway down`
    """
    from slipway_sandbox.sandbox import Sandbox

    Sandbox(Home()).down()
    emit({"ok": True}, as_json, lambda _: out.print("The sandbox is down."))


def env(as_json: AsJson = False) -> None:
    """Print the sandbox's addresses and credentials for a shell, with kubectl on the PATH.

    Example: `eval "$(slipway env)" && kubectl get inferenceservices`
    """
    from slipway_sandbox.installing import PREFIX

    if not (home := running_sandbox()):
        raise SandboxError("No sandbox is running.", "Run `slipway up`.")
    if as_json:
        print_json(home.exports())
        return
    for name, value in home.exports().items():
        print(f"export {name}={shlex.quote(value)}")
    print(f'export PATH="$PATH":{shlex.quote(str(PREFIX / "bin"))}')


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
        from slipway.provider.doctor import examine

        checks = list(examine(image_timeout))
    ok = all(check.ok for check in checks)
    if as_json:
        print_json({"ok": ok, "checks": checks})
    for check in () if as_json else checks:
        text = f"{check.name}: {check.message} {check.remedy or ''}"
        line("ok" if check.ok else "failed", text, "green" if check.ok else "bold red")
    raise typer.Exit(0 if ok else Owner.PLATFORM.exit_code)


def migrate(as_json: AsJson = False) -> None:
    """Create or upgrade the ledger's tables, through Airflow's connection. Safe to repeat.

    Example: `kubectl exec -n airflow airflow-worker-0 -- slipway migrate`
    """
    _use_airflows_connections()
    with redirect_stdout(sys.stderr):
        from slipway.provider.hooks import PlatformHook

        PlatformHook().ledger.migrate()
    emit({"ok": True}, as_json, lambda _: out.print("The ledger is up to date."))
