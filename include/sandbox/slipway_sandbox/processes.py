"""Starts components detached, and stops them with all that they started."""

import os
import signal
import subprocess
import time
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import psutil

from slipway_sandbox.home import Home, SandboxError

# Inherited by every descendant, so that one whose parent was killed is still known to be ours.
MARK = "SLIPWAY_SANDBOX_COMPONENT"
_START_S = 240
_STOP_S = 8
# A first run that ends within this many seconds has failed to start, and its error must be shown.
_FIRST_RUN_S = 20
_RESTARTS = """
trap 'kill $child; wait $child; exit' TERM INT
started=$(($(date +%s) + $1)); shift
while :; do
    "$@" & child=$!
    wait $child
    [ "$(date +%s)" -ge $started ] || exit 1
    sleep 2
done
"""


@dataclass(frozen=True)
class Component:
    name: str
    command: list[str]
    is_ready: Callable[[], object]
    environment: Mapping[str, str] = field(default_factory=dict)


def restarting(command: list[str], first_run_s: int = _FIRST_RUN_S) -> list[str]:
    """As Kubernetes would. Airflow's components exit when their database is away."""
    return ["sh", "-c", _RESTARTS, "sh", str(first_run_s), *command]


def inherited_environment() -> dict[str, str]:
    """Without the user's own cloud and cluster, which the sandbox must never reach."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("AWS_", "KUBE", "PG", "MINIO_", "ETCD_"))
    }
    no_proxy = ",".join(filter(None, ["127.0.0.1", kept.get("no_proxy") or kept.get("NO_PROXY")]))
    return kept | {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "NO_PROXY": no_proxy,
        "no_proxy": no_proxy,
        "SPT_NOENV": "1",  # Keeps setproctitle from overwriting the mark.
    }


def find(home: Home, name: str) -> psutil.Process | None:
    with suppress(KeyError, psutil.Error):
        pid, started = home.state.processes[name]
        process = psutil.Process(pid)
        if abs(process.create_time() - started) < 2 and process.status() != psutil.STATUS_ZOMBIE:
            return process
    return None


def start(home: Home, component: Component) -> None:
    if find(home, component.name):
        return
    stop(home, component.name)  # Processes that outlived a killed component.
    (home.path / "logs").mkdir(exist_ok=True)
    environment = inherited_environment() | dict(component.environment) | {MARK: f"{home.path}:{component.name}"}
    # Popen warns when it is dropped with its process running, which is the point here.
    with (home.path / "logs" / f"{component.name}.log").open("ab") as log, warnings.catch_warnings(action="ignore"):
        pid = subprocess.Popen(
            component.command,
            cwd=home.path,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        ).pid
    home.state.processes[component.name] = (pid, psutil.Process(pid).create_time())
    home.save()


def await_ready(home: Home, component: Component) -> None:
    deadline = time.monotonic() + _START_S
    while find(home, component.name) and time.monotonic() < deadline:
        with suppress(Exception):  # Each server raises something different until it is ready.
            if component.is_ready():
                return
        time.sleep(0.25)
    log = home.path / "logs" / f"{component.name}.log"
    tail = "\n".join(log.read_text(errors="replace").splitlines()[-12:])
    raise SandboxError(f"{component.name} did not start. Its last lines:\n{tail}\n", f"See {log}.")


def family(home: Home, name: str) -> list[psutil.Process]:
    members = set()
    if leader := find(home, name):
        with suppress(psutil.Error):
            members = {leader, *leader.children(recursive=True)}
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get(MARK) == f"{home.path}:{name}":
                members.add(process)
    return list(members)


def stop(home: Home, *names: str, stop_signal: int = signal.SIGTERM) -> None:
    members = [member for name in names for member in family(home, name)]
    leaders = [leader for name in names if (leader := find(home, name))]
    _signal_and_wait(leaders, stop_signal)
    _signal_and_wait(members + [member for name in names for member in family(home, name)], signal.SIGKILL)
    for name in names:
        home.state.processes.pop(name, None)
    home.save()


def _signal_and_wait(processes: list[psutil.Process], number: int) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)
    deadline = time.monotonic() + _STOP_S
    while any(map(_is_alive, processes)) and time.monotonic() < deadline:
        psutil.wait_procs(processes, 0.1)


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
