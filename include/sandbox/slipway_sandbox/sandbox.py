"""Starts and stops the sandbox."""

import logging
import signal
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx
from filelock import FileLock

from slipway.cluster.api import Resource
from slipway_sandbox import airflow_setup, processes, provisioning, servers
from slipway_sandbox.certificates import issue_certificates
from slipway_sandbox.home import Home, SandboxError, is_free
from slipway_sandbox.installer import install_servers
from slipway_sandbox.site import init
from slipway_sandbox.stand_ins import admin_cluster

log = logging.getLogger(__name__)

_SERVERS = {
    each.__name__: each
    for each in (
        *(servers.postgres, servers.minio, servers.etcd, servers.kubernetes, servers.redis),
        *(servers.kube_controllers, servers.kube_scheduler, servers.node, servers.kserve),
    )
}
# The component that listens on a port, where their names differ.
_LISTENER = {"etcd_peer": "etcd", "airflow": "api-server", "gateway": "node"}
_AIRFLOW = (*airflow_setup.COMMANDS, airflow_setup.WORKER)
_ON_THE_CLUSTER = ("kube_controllers", "kube_scheduler", "node", "kserve")
_SERVICES_RETURN_S = 120


class Sandbox:
    def __init__(self, home: Home) -> None:
        self.home = home

    def up(self, *, production: bool = False) -> None:
        """Starts whatever is not running. If that fails, nothing that it started stays.

        With `production`, Airflow is set up from the Helm values. One that was set up the other way is restarted.
        """
        install_servers()
        with self._locked():
            if production != self.home.state.production:
                self.stop(*_AIRFLOW, "redis")
                self.home.state.production = production
            running = {name for name in self.home.state.processes if processes.find(self.home, name)}
            try:
                self._up()
            except BaseException:
                processes.stop(self.home, *self.home.state.processes.keys() - running)
                raise

    def down(self) -> None:
        if not (self.home.path / "state.json").exists():
            return
        with self._locked():
            self.stop(*_AIRFLOW, *_ON_THE_CLUSTER)
            # The API server keeps nothing of its own, and would wait a minute for open watches.
            self.stop("kubernetes", stop_signal=signal.SIGKILL)
            # On SIGTERM, Postgres would wait for every client to leave.
            self.stop("postgres", "minio", "etcd", "redis", stop_signal=signal.SIGINT)

    def start(self, *names: str) -> None:
        components = [
            _SERVERS[name](self.home) if name in _SERVERS else airflow_setup.airflow_component(self.home, name)
            for name in names
        ]
        running = {name for name in names if processes.find(self.home, name)}
        for component in components:
            processes.start(self.home, component)
        for component in components:
            try:
                processes.await_ready(self.home, component)
            except SandboxError:
                if component.name not in running:
                    raise
                # It was exiting, or stuck: a scheduler that has lost its database first waits for its workers.
                self.stop(component.name)
                processes.start(self.home, component)
                processes.await_ready(self.home, component)

    def stop(self, *names: str, stop_signal: int = signal.SIGTERM) -> None:
        processes.stop(self.home, *names, stop_signal=stop_signal)

    def _up(self) -> None:
        home = self.home
        for name, port in list(home.state.ports.items()):
            if not processes.find(home, _LISTENER.get(name, name)) and not is_free(port):
                del home.state.ports[name]
        site = init(home)
        issue_certificates(home)
        log.info("Starting Postgres, MinIO, etcd and kube-apiserver")
        self.start("etcd", "minio", "kubernetes", "postgres")
        provisioning.create_databases(home)
        s3 = provisioning.prepare_cluster(home, site)
        if not processes.find(home, "scheduler"):
            home.state.airflow_environment = airflow_setup.airflow_environment(home, site.settings, s3)
        self._migrate()
        self.start(*_ON_THE_CLUSTER)
        log.info("Installing Slipway's chart, and starting Airflow")
        with ThreadPoolExecutor(1) as beside:
            installed = beside.submit(provisioning.install_chart, home, site)
            airflow_setup.migrate_airflow(home)
            installed.result()
        if home.state.production:
            self.start("redis")
        self.start(*(_AIRFLOW if home.state.production else airflow_setup.COMMANDS))
        self._await_services()

    def _migrate(self) -> None:
        """In format 1 the services' pods had no Deployments. Their Deployments now make them anew."""
        if self.home.state.format_version == 1:
            self.stop("node", "kserve")
            provisioning.kubectl(self.home, "delete", "pods", "--selector=component=predictor", "--force")
            self.home.state.format_version = 2

    def _await_services(self) -> None:
        """Waits for the gateway, and for what was deployed before a `down`, which restarts by itself."""
        deadline, cluster = time.monotonic() + _SERVICES_RETURN_S, admin_cluster(self.home)
        services = (each.get("status", {}).get("url") for each in cluster.find(Resource.INFERENCE_SERVICE, {}))
        for url in filter(None, (self.home.url("gateway"), *services)):
            while time.monotonic() < deadline and not _answers(url):
                time.sleep(0.25)
        if not _answers(self.home.url("gateway")):
            remedy = f"Read the node's log in {self.home.path}, and run `slipway up` again."
            raise SandboxError("The gateway did not start.", remedy)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        home = self.home
        present = {path.name for path in home.path.glob("*")}
        if present and not present & {"lock", "state.json"}:
            raise SandboxError(f"{home.path} holds other files.", "Point SLIPWAY_HOME at a new or empty folder.")
        home.path.mkdir(parents=True, exist_ok=True)
        home.path.chmod(0o700)
        with FileLock(home.path / "lock"):
            vars(home).pop("state", None)  # Another command may have changed it while this one waited.
            home.save()
            yield


def _answers(url: str) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(url, trust_env=False).is_success
    return False
