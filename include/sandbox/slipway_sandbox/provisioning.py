"""Sets the servers up as a platform team would, with `slipway secrets` and helm, so that every run proves them."""

import base64
import json
import os
from functools import partial
from pathlib import Path

import boto3
import psycopg
import yaml
from psycopg import sql

from slipway.cluster.hub_tokens import write_token
from slipway.installation.folder import helm_arguments, policy_for
from slipway.installation.rights import Json
from slipway.installation.secrets import Secrets, s3_secret_of
from slipway.installation.site import ROLES, Site
from slipway.settings import ClientSettings
from slipway_sandbox.certificates import kubeconfig
from slipway_sandbox.home import Home
from slipway_sandbox.installer import program
from slipway_sandbox.servers import run
from slipway_sandbox.site import folder_of
from slipway_sandbox.stand_ins import LOCAL_PORT, admin_cluster

_YEAR_S = 365 * 24 * 3600
# It stands for all of Airflow's accounts, since its components share a connection here.
_ACCOUNT = "airflow-worker"


def kubectl(home: Home, *arguments: str, stdin: str | None = None) -> str:
    options = [f"--kubeconfig={home.kubeconfig}", f"--cache-dir={home.path / 'kubectl'}"]
    return run([program("kubectl"), *arguments, *options], stdin=stdin)


def helm(home: Home, *arguments: str) -> str:
    folders = ("HELM_CACHE_HOME", "HELM_CONFIG_HOME", "HELM_DATA_HOME", "KUBECACHEDIR")
    variables = dict.fromkeys(folders, str(home.path / "helm")) | {"KUBECONFIG": str(home.kubeconfig)}
    return run([program("helm"), *arguments], variables)


def create_databases(home: Home) -> None:
    with psycopg.connect(home.database_url("postgres"), autocommit=True) as server:
        for name in ("airflow", "slipway"):
            if not server.execute("SELECT 1 FROM pg_database WHERE datname = %s", [name]).fetchone():
                server.execute(sql.SQL("CREATE DATABASE {}").format(sql.Identifier(name)))


def s3_credentials(home: Home, policy: Json) -> dict[str, str]:
    """Credentials that have that policy and no more."""
    session = boto3.Session(home.secret("minio_user"), home.secret("minio"), region_name="us-east-1")
    granted = session.client("sts", endpoint_url=home.url("minio")).assume_role(
        RoleArn="arn:aws:iam::000000000000:role/sandbox",
        RoleSessionName="sandbox",
        Policy=json.dumps(policy, separators=(",", ":")),
        DurationSeconds=_YEAR_S,
    )["Credentials"]
    return {
        "AWS_ENDPOINT_URL": home.url("minio"),
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": granted["AccessKeyId"],
        "AWS_SECRET_ACCESS_KEY": granted["SecretAccessKey"],
        "AWS_SESSION_TOKEN": granted["SessionToken"],
    }


def prepare_cluster(home: Home, site: Site) -> dict[str, str]:
    """All that comes before Slipway's chart. Returns Airflow's S3 credentials."""
    namespace, airflow = site.settings.namespace, site.airflow_namespace
    home.write("kubeconfig", kubeconfig(home, home.secret("kubernetes"), namespace))
    # MinIO's temporary keys have more parts than `slipway secrets` asks for, so it finds them made.
    keys = {role: s3_credentials(home, policy_for(site, role)) for role in ROLES}
    objects = [_object("Namespace", None, namespace), _object("Namespace", None, airflow)]
    objects.append(_object("ServiceAccount", airflow, _ACCOUNT))
    for role, variables in keys.items():
        data = {name: base64.b64encode(value.encode()).decode() for name, value in variables.items()}
        objects.append(_object("Secret", *s3_secret_of(site, role)) | {"data": data})
    crd = ClientSettings.load().kserve_crd or Path(__file__).with_name("crd.yaml")
    kubectl(home, "apply", "--server-side", "--force-conflicts", "-f-", f"-f{crd}", stdin=yaml.safe_dump_all(objects))
    answers = {
        "LEDGER_URL": home.database_url("slipway"),
        "AIRFLOW_DATABASE_URL": home.database_url("airflow"),
        "HUB_TOKEN": os.environ.get("HF_TOKEN", ""),
        "WEBHOOK_SECRET": os.environ.get("SLIPWAY_WEBHOOK_SECRET", ""),
    }
    Secrets(site, partial(kubectl, home), answers, ask=lambda _: "").store()
    token = kubectl(home, "create", "token", _ACCOUNT, f"--namespace={airflow}", f"--duration={_YEAR_S}s")
    home.write("airflow/kubeconfig", kubeconfig(home, token.strip(), namespace))
    return keys["airflow"]


def install_chart(home: Home, site: Site, *options: str) -> None:
    values: Json = {
        "airflow": {"apiServerAccounts": ["airflow-api-server", _ACCOUNT]},
        "gateway": {"service": {"annotations": {LOCAL_PORT: str(home.port("gateway"))}}},
    }
    ours = "-f", str(home.write("chart-values.json", values)), "--timeout=5m"
    helm(home, *helm_arguments(site, folder_of(home)), *ours, *options)
    if hub_token := os.environ.get("HF_TOKEN"):
        write_token(admin_cluster(home), "admin", hub_token)


def _object(kind: str, namespace: str | None, name: str) -> Json:
    return {"apiVersion": "v1", "kind": kind, "metadata": {"name": name, "namespace": namespace}}
