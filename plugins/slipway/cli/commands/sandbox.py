"""Commands that run the sandbox."""

import shlex
from typing import Annotated

import typer

from slipway.cli.connection import running_sandbox
from slipway.cli.conventions import AsJson, emit, print_json
from slipway.cli.display import line, out

_PRODUCTION = "Set Airflow up as the values from `slipway init` do: Celery, the FAB auth manager and a path prefix."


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
    """Print the sandbox's addresses and credentials for a shell, with kubectl and helm on the PATH.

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
