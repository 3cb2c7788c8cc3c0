"""How Postgres, MinIO, etcd, Redis, Kubernetes and the two stand-ins are run."""

import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Mapping

import httpx
import psycopg
from redis import Redis

from slipway_sandbox.certificates import mutual_tls, tls_file
from slipway_sandbox.home import Home, SandboxError
from slipway_sandbox.installer import program
from slipway_sandbox.processes import Component, inherited_environment


def run(command: list[str], environment: Mapping[str, str] | None = None, stdin: str | None = None) -> str:
    variables = inherited_environment() | dict(environment or {})
    # In a session of its own it has no terminal, so a prompt for a password reads `stdin`.
    done = subprocess.run(command, env=variables, input=stdin, capture_output=True, text=True, start_new_session=True)
    if done.returncode:
        output = (done.stdout + done.stderr).strip()[-1500:]
        raise SandboxError(f"`{' '.join(command[:6])}` failed:\n{output}\n", "Fix that, and run `slipway up` again.")
    return done.stdout


def _flags(**options: object) -> list[str]:
    return [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]


def _unprivileged() -> list[str]:
    """Postgres refuses root. In a user namespace it has another id, and still reads a folder that is root's alone."""
    if os.geteuid():
        return []
    prefix = ["unshare", "--user", "--map-user=1000", "--map-group=1000"]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"], capture_output=True).returncode:
        raise SandboxError("Postgres refuses root, and user namespaces are not allowed here.", "Run as another user.")
    return prefix


def postgres(home: Home) -> Component:
    data, prefix = home.path / "postgres", _unprivileged()
    if not data.exists():
        draft, password = data.with_suffix(".new"), home.write("postgres-password", home.secret("postgres"))
        shutil.rmtree(draft, ignore_errors=True)
        options = _flags(pgdata=draft, username="slipway", pwfile=password, auth="scram-sha-256", encoding="UTF8")
        run([*prefix, program("initdb"), *options, "--no-locale", "--no-sync"])
        draft.rename(data)
        password.unlink()
    options = _flags(
        listen_addresses="127.0.0.1", port=home.port("postgres"), unix_socket_directories="", max_connections=300
    )

    def is_ready() -> bool:
        with psycopg.connect(home.database_url("postgres"), connect_timeout=2):
            return True

    return Component("postgres", [*prefix, program("postgres"), "-D", str(data), *options], is_ready)


def minio(home: Home) -> Component:
    options = _flags(address=f"127.0.0.1:{home.port('minio')}", certs_dir=home.path / "minio-certs")
    environment = {
        "MINIO_ROOT_USER": home.secret("minio_user"),
        "MINIO_ROOT_PASSWORD": home.secret("minio"),
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_CALLHOME_ENABLE": "off",
    }
    return Component(
        "minio",
        [program("minio"), "server", str(home.path / "minio"), *options, "--quiet"],
        lambda: httpx.get(f"{home.url('minio')}/minio/health/cluster", trust_env=False).is_success,
        environment,
    )


def etcd(home: Home) -> Component:
    clients, peers = home.url("etcd", "https"), home.url("etcd_peer", "https")
    tls = {
        "cert_file": tls_file(home, "cert"),
        "key_file": tls_file(home, "key"),
        "trusted_ca_file": tls_file(home, "ca"),
        "client_cert_auth": "true",
    }
    options = _flags(
        data_dir=home.path / "etcd",
        listen_client_urls=clients,
        advertise_client_urls=clients,
        listen_peer_urls=peers,
        initial_advertise_peer_urls=peers,
        initial_cluster=f"default={peers}",
        **tls,
        **{f"peer_{name}": value for name, value in tls.items()},
    )
    return Component(
        "etcd",
        [program("etcd"), *options],
        lambda: httpx.get(f"{clients}/health", verify=mutual_tls(home), trust_env=False).is_success,
    )


def redis(home: Home) -> Component:
    lines = ["bind 127.0.0.1", f"port {home.port('redis')}", f"requirepass {home.secret('redis')}", "appendonly yes"]
    config = home.write("redis.conf", "\n".join(lines))

    def is_ready() -> object:
        with Redis.from_url(home.redis_url) as client:
            return client.ping()

    return Component("redis", [program("redis-server"), str(config)], is_ready)


def kubernetes(home: Home) -> Component:
    token, (cert, key, ca) = home.secret("kubernetes"), (tls_file(home, name) for name in ("cert", "key", "ca"))
    options = _flags(
        bind_address="127.0.0.1",
        advertise_address="127.0.0.1",
        secure_port=home.port("kubernetes"),
        tls_cert_file=cert,
        tls_private_key_file=key,
        etcd_servers=home.url("etcd", "https"),
        etcd_cafile=ca,
        etcd_certfile=cert,
        etcd_keyfile=key,
        kubelet_certificate_authority=ca,
        kubelet_client_certificate=cert,
        kubelet_client_key=key,
        kubelet_preferred_address_types="InternalIP",
        token_auth_file=home.write("tls/tokens.csv", f"{token},admin,admin,system:masters\n"),
        anonymous_auth="false",
        authorization_mode="RBAC",
        service_account_issuer="https://kubernetes.default.svc",
        service_account_key_file=tls_file(home, "tokens-key"),
        service_account_signing_key_file=tls_file(home, "tokens-key"),
        service_cluster_ip_range="10.0.0.0/24",
        endpoint_reconciler_type="none",
        # On etcd 3.4 a watch otherwise fails with "Too large resource version".
        watch_cache="false",
    )
    url, headers = f"{home.url('kubernetes', 'https')}/readyz", {"Authorization": f"Bearer {token}"}
    return Component(
        "kubernetes",
        [program("kube-apiserver"), *options],
        lambda: httpx.get(url, headers=headers, verify=mutual_tls(home), trust_env=False).is_success,
    )


def kube_controllers(home: Home) -> Component:
    # Not the EndpointSlice controller: the API server refuses the loopback addresses that pods have here.
    workloads = "deployment,replicaset,daemonset,job"
    controllers = f"{workloads},garbagecollector,resourcequota,disruption,serviceaccount,persistentvolume-binder"
    options = _flags(kubeconfig=home.kubeconfig, secure_port=0, leader_elect="false", controllers=controllers)
    return Component("kube_controllers", [program("kube-controller-manager"), *options], lambda: True)


def kube_scheduler(home: Home) -> Component:
    options = _flags(kubeconfig=home.kubeconfig, secure_port=0, leader_elect="false")
    return Component("kube_scheduler", [program("kube-scheduler"), *options], lambda: True)


def node(home: Home) -> Component:
    port = home.port("node")

    def is_ready() -> bool:
        socket.create_connection(("127.0.0.1", port), 1).close()
        return True

    return Component("node", [sys.executable, "-m", "slipway_sandbox.node.main", str(home.path)], is_ready)


def kserve(home: Home) -> Component:
    return Component("kserve", [sys.executable, "-m", "slipway_sandbox.kserve", str(home.path)], lambda: True)
