"""Sites for `slipway init`, and what real helm makes of them."""

import boto3
import yaml

from slipway.installation.folder import CHART_VALUES, write_folder
from slipway.installation.rights import policy_of, rights_of
from slipway.installation.site import site_of
from slipway_sandbox.installer import program
from slipway_sandbox.provisioning import s3_credentials
from tests.support.commands import checked

LEAST = {"registry": "registry.example.com/ml", "bucket": "acme-slipway", "admins": ["ada"]}
EVERYTHING = LEAST | {
    "namespace": "models",
    "airflow_namespace": "flows",
    "sources": ["s3://team-models/{user}/"],
    "s3_endpoint_url": "http://minio.storage.svc:9000",
    "egress": ["10.0.8.7/24:443", "10.96.0.10:53"],
    "gateway_url": "https://models.example.com",
    "airflow_url": "https://example.com/airflow",
    "ingress_class": "nginx",
    "ingress_annotations": {"cert-manager.io/cluster-issuer": "public"},
    "cache_claim": "models-cache",
    "image_pull_secrets": ["pull"],
    "deployment_mode": "Knative",
    "prometheus_namespace": "monitoring",
    "prometheus_labels": {"release": "prometheus"},
    "runbook_url": "https://git.example.com/slipway/docs/runbook.md",
}


def rendered(record, folder, *options):
    """The chart's objects, by kind and name."""
    write_folder(site := site_of(record), folder)
    release = "slipway", folder / "chart", "-n", site.settings.namespace, "-f", folder / CHART_VALUES
    printed = checked(program("helm"), "template", *release, *options)
    return {(each["kind"], each["metadata"]["name"]): each for each in yaml.load_all(printed, yaml.CSafeLoader) if each}


def keys_of(home, role, settings, without=None):
    rights = [each for each in rights_of(role, settings, create_buckets=True) if each != without]
    policy = policy_of(rights, settings)
    # A policy needs a statement.
    policy["Statement"] = policy["Statement"] or [
        {"Effect": "Deny", "Action": ["s3:*"], "Resource": ["arn:aws:s3:::*"]}
    ]
    return s3_credentials(home, policy)


def s3_as(home, role, settings, without=None):
    granted = keys_of(home, role, settings, without)
    keys = {name.lower(): granted[name] for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")}
    return boto3.client("s3", region_name="us-east-1", endpoint_url=granted["AWS_ENDPOINT_URL"], **keys)
