"""Commands that install a platform, and that check or migrate one."""

import os
import subprocess
import sys
from contextlib import redirect_stdout
from getpass import getpass
from pathlib import Path
from typing import Annotated

import typer

from slipway.cli.connection import adopt_sandbox
from slipway.cli.conventions import AsJson, emit, print_json, read_file
from slipway.cli.display import err, line, out
from slipway.core.errors import Code, Owner, SlipwayError
from slipway.core.text import printable, shorten
from slipway.settings import Settings

SiteFile = Annotated[
    Path, typer.Argument(exists=True, dir_okay=False, help="YAML, with `registry`, `bucket` and `admins`.")
]


def init(
    site_file: SiteFile,
    folder: Annotated[Path, typer.Argument(file_okay=False, help="Where to write. Earlier output is replaced.")],
    as_json: AsJson = False,
) -> None:
    """Write a site's chart, its Helm values and Airflow's, and its IAM policies. Print the commands that are left.

    It reaches no cluster, and writes no secret. Example: `slipway init site.yaml site`
    """
    from slipway.installation.folder import remaining_steps, write_folder
    from slipway.installation.site import read_site

    site = read_site(read_file(site_file))
    files, steps = write_folder(site, folder), remaining_steps(site, site_file, folder)
    if as_json:
        print_json({"files": files, "steps": steps})
        return
    out.print(printable(f"# Wrote {', '.join(str(file.relative_to(folder)) for file in files)} in {folder}."))
    for step in steps:
        out.print(printable(f"\n# {step.purpose}."), style="dim")
        if step.command:
            out.print(printable(step.command))


def secrets(site_file: SiteFile, as_json: AsJson = False) -> None:
    """Make the namespaces and the Secrets, in kubectl's current cluster. It asks only for what is missing.

    A variable answers a question, or replaces a stored value: `LEDGER_URL`, `AIRFLOW_DATABASE_URL`, `HUB_TOKEN`,
    `WEBHOOK_SECRET`, and for each role's key, the like of `QUANTIZER_ACCESS_KEY_ID` and `QUANTIZER_SECRET_ACCESS_KEY`.

    Example: `slipway secrets site.yaml`
    """
    from slipway.installation.secrets import Secrets
    from slipway.installation.site import read_site

    site = read_site(read_file(site_file))
    err.print(printable(f"In the cluster {_kubectl('config', 'current-context').strip()}"))
    stored = Secrets(site, _kubectl, os.environ, _ask).store()
    emit({"secrets": stored}, as_json, lambda _: line("stored", "\n".join(stored), "green"))


def _ask(question: str) -> str:
    return getpass(f"{question}: ") if sys.stdin.isatty() else ""


def _kubectl(*arguments: str, stdin: str | None = None) -> str:
    remedy = "Check that kubectl is installed, and that its current context is the cluster's, as an admin."
    try:
        done = subprocess.run(["kubectl", *arguments], input=stdin, capture_output=True, text=True)
    except OSError as error:
        raise SlipwayError(Code.CLUSTER_NOT_READY, f"Could not run kubectl: {error.strerror}.", remedy) from None
    if done.returncode:
        raise SlipwayError(Code.CLUSTER_NOT_READY, f"kubectl failed: {shorten(done.stderr.strip(), 500)}", remedy)
    return done.stdout


def _use_airflows_connections() -> None:
    adopt_sandbox(("SLIPWAY_", "HF_", "AIRFLOW_"))
    # As Airflow's own command does. Without it, connections in Airflow's database are not found.
    os.environ["_AIRFLOW_PROCESS_CONTEXT"] = "server"
    os.environ["AIRFLOW__LOGGING__LOGGING_LEVEL"] = "ERROR"


def doctor(
    image_timeout: Annotated[
        float, typer.Option(help="Seconds to wait for each pod to get a node and its image.")
    ] = 600,
    as_json: AsJson = False,
) -> None:
    """Check an installation. Run it where Airflow's workers run, with their settings.

    It starts a small pod for each role, and the quantizer's takes a GPU for some seconds.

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

    The chart runs it at each install and upgrade.

    Example: `kubectl exec -n airflow airflow-worker-0 -- slipway migrate`
    """
    from slipway.ledger import gateway_role
    from slipway.ledger.database import Ledger
    from slipway.ledger.serving.routing_queries import publish_config

    with redirect_stdout(sys.stderr):
        if url := Settings.load().ledger_url:
            ledger = Ledger(url.get_secret_value())
        else:
            _use_airflows_connections()
            from slipway.provider.hooks import PlatformHook

            ledger = PlatformHook().ledger
        ledger.migrate(settings := Settings.load())
        publish_config(ledger, settings)
        if settings.gateway_password:
            gateway_role.provide(ledger, settings.gateway_password.get_secret_value())
    emit({"ok": True}, as_json, lambda _: out.print("The ledger is up to date."))
