"""Sets the servers up as a platform team would, from the files in `deploy/`, so that every run proves them."""

import base64
import json
import os
import re
from pathlib import Path

import boto3
import psycopg
import yaml
from psycopg import sql

from slipway.bundled import DEPLOY
from slipway.cluster.hub_tokens import write_token
from slipway.ledger.database import Ledger
from slipway.ledger.serving.routing_queries import publish_config
from slipway.settings import ClientSettings, Settings
from slipway_sandbox.certificates import kubeconfig
from slipway_sandbox.home import Home
from slipway_sandbox.installer import program
from slipway_sandbox.servers import run
from slipway_sandbox.stand_ins import LOCAL_PORT, admin_cluster

_POD_ROLES = ("inspector", "quantizer", "predictor")
_YEAR_S = 365 * 24 * 3600


def kubectl(home: Home, *arguments: str, stdin: str | None = None) -> str:
    options = [f"--kubeconfig={home.kubeconfig}", f"--cache-dir={home.path / 'kubectl'}"]
    return run([program("kubectl"), *arguments, *options], stdin=stdin)


def create_databases(home: Home, settings: Settings) -> None:
    with psycopg.connect(home.database_url("postgres"), autocommit=True) as server:
        for name in ("airflow", "slipway"):
            if not server.execute("SELECT 1 FROM pg_database WHERE datname = %s", [name]).fetchone():
                server.execute(sql.SQL("CREATE DATABASE {}").format(sql.Identifier(name)))
    ledger = Ledger(home.database_url("slipway"))
    ledger.migrate(settings)
    publish_config(ledger, settings)
    ledger.engine.dispose()


def s3_credentials(home: Home, role: str, settings: Settings) -> dict[str, str]:
    """Credentials that have the role's policy and no more."""
    names = {"slipway-models": settings.model_bucket, "slipway-rewards": settings.reward_bucket}
    names["/slipway/"] = f"/{settings.installation}/"
    policy = re.sub("|".join(names), lambda found: names[found[0]], (DEPLOY / "s3" / f"{role}.json").read_text())
    session = boto3.Session(home.secret("minio_user"), home.secret("minio"), region_name="us-east-1")
    granted = session.client("sts", endpoint_url=home.url("minio")).assume_role(
        RoleArn=f"arn:aws:iam::000000000000:role/{role}",
        RoleSessionName=role,
        Policy=json.dumps(json.loads(policy)),
        DurationSeconds=_YEAR_S,
    )["Credentials"]
    return {
        "AWS_ENDPOINT_URL": home.url("minio"),
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": granted["AccessKeyId"],
        "AWS_SECRET_ACCESS_KEY": granted["SecretAccessKey"],
        "AWS_SESSION_TOKEN": granted["SessionToken"],
    }


def set_up_cluster(home: Home, settings: Settings) -> None:
    namespace = settings.namespace
    home.write("kubeconfig", kubeconfig(home, home.secret("kubernetes"), namespace))
    folders = (kubectl(home, "kustomize", str(DEPLOY / folder)) for folder in ("kubernetes", "cache"))
    ours = [manifest for folder in folders for manifest in yaml.safe_load_all(folder)]
    for manifest in (each for each in ours if each["kind"] != "PersistentVolume"):
        manifest["metadata"]["name" if manifest["kind"] == "Namespace" else "namespace"] = namespace
        if (manifest["kind"], manifest["metadata"]["name"]) == ("Service", "slipway-gateway"):
            manifest["metadata"]["annotations"] = {LOCAL_PORT: str(home.port("gateway"))}
    secrets = {f"slipway-{role}-s3": s3_credentials(home, role, settings) for role in _POD_ROLES}
    secrets[settings.hub_secret] = {"HF_TOKEN": os.environ.get("HF_TOKEN", "")}
    secrets["slipway-gateway"] = {"SLIPWAY_LEDGER_URL": home.database_url("slipway")}
    secrets["slipway-gateway"] |= s3_credentials(home, "gateway", settings)
    # Airflow's Helm chart would make the first two.
    others = [
        _object("Namespace", "airflow"),
        _object("ServiceAccount", "airflow-worker", "airflow"),
        *(
            _object("Secret", name, namespace)
            | {"data": {k: base64.b64encode(v.encode()).decode() for k, v in data.items()}}
            for name, data in secrets.items()
        ),
    ]
    apply = ("apply", "--server-side", "--force-conflicts", "--filename")
    kubectl(home, *apply, "-", stdin=yaml.safe_dump_all(ours + others))
    kubectl(home, *apply, ClientSettings.load().kserve_crd or str(Path(__file__).with_name("crd.yaml")))
    if hub_token := os.environ.get("HF_TOKEN"):
        write_token(admin_cluster(home), "admin", hub_token)
    # One account stands for both of the chart's, since Airflow's components share a connection here.
    binding = (
        "create",
        "rolebinding",
        "sandbox-pages",
        "--role=slipway-pages",
        "--serviceaccount=airflow:airflow-worker",
    )
    kubectl(home, *apply, "-", stdin=kubectl(home, *binding, "--dry-run=client", "--output=yaml"))
    token = kubectl(home, "create", "token", "airflow-worker", "--namespace=airflow", f"--duration={_YEAR_S}s")
    home.write("airflow/kubeconfig", kubeconfig(home, token.strip(), namespace))


def _object(kind: str, name: str, namespace: str | None = None) -> dict[str, object]:
    return {
        "apiVersion": "v1",
        "kind": kind,
        "metadata": {"name": name} | ({"namespace": namespace} if namespace else {}),
    }
