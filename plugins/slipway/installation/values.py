"""The values of Slipway's chart and of Airflow's, for a site."""

import json
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import yaml

from slipway import __version__
from slipway.bundled import DEPLOY
from slipway.installation.site import Role, Site, egress_rule

Values = dict[str, Any]
_KNATIVE = ("knative-serving", "istio-system", "kourier-system")
_KSERVES_INGRESS = ("istio-system", "envoy-gateway-system")


def slipway_values(site: Site) -> Values:
    settings = site.settings
    callers = [
        *(_KNATIVE if settings.on_knative else ()),
        *(() if settings.cluster_local else _KSERVES_INGRESS),
        *filter(None, [site.prometheus_namespace]),
    ]
    values: Values = {
        "images": {"airflow": site.image("airflow"), "gateway": site.image("gateway")},
        "settings": site.variables,
        "airflow": {"namespace": site.airflow_namespace},
        "network": {"predictorCallers": list(dict.fromkeys(callers)), "egress": _egress(site)},
    }
    if site.s3_roles:
        values["accountAnnotations"] = {role: _irsa(site, role) for role in site.s3_roles if role != "airflow"}
    if site.ingress_class:
        ingress = {"host": urlsplit(settings.gateway_url or "").hostname, "className": site.ingress_class}
        tls = {"tlsSecret": "slipway-gateway-tls", "annotations": site.ingress_annotations}
        values["gateway"] = {"ingress": ingress | tls}
    if settings.cache_claim:
        values["cache"] = {"path": site.cache_path}
    if site.prometheus_namespace:
        runbook = {"runbookUrl": site.runbook_url} if site.runbook_url else {}
        values["monitoring"] = {"enabled": True, "labels": site.prometheus_labels} | runbook
    return values


def _egress(site: Site) -> list[dict[str, str | int]]:
    """With the store and the Hub, where the address is an IP or names a Service. Other names could be anywhere."""
    rules = list(map(egress_rule, site.egress))
    for url in map(urlsplit, filter(None, (site.settings.s3_endpoint_url, site.settings.hub_endpoint))):
        host = (url.hostname or "").removesuffix(".cluster.local")
        with suppress(ValueError):
            place = host.split(".")[-2] if host.endswith(".svc") else host
            rule = egress_rule(f"{place}:{url.port or (443 if url.scheme == 'https' else 80)}")
            rules += [rule] if host.endswith(".svc") or "cidr" in rule else []
    return rules


def airflow_values(site: Site) -> Values:
    settings = site.settings
    values: Values = yaml.safe_load((DEPLOY / "airflow-values.yaml").read_bytes())
    values["images"] = {"airflow": {"repository": site.image("airflow").rpartition(":")[0], "tag": __version__}}
    if settings.image_pull_secrets:
        values["imagePullSecrets"] = list(settings.image_pull_secrets)
    connections = {
        settings.kubernetes_conn_id: {"conn_type": "kubernetes", "extra": {"in_cluster": True}},
        settings.aws_conn_id: {"conn_type": "aws"},
    }
    variables = {connection_variable(name): json.dumps(each) for name, each in connections.items()} | site.variables
    # The kubelet expands $(NAME), and reads $$ as $.
    values["env"] = [{"name": name, "value": value.replace("$", "$$")} for name, value in variables.items()]
    ledger = connection_variable(settings.ledger_conn_id)
    values["secret"] = [{"envName": ledger, "secretName": "slipway-ledger", "secretKey": "connection"}]
    if site.s3_roles:
        account = {"serviceAccount": {"annotations": _irsa(site, "airflow")}}
        values |= {"workers": {"celery": account}, "apiServer": account, "triggerer": values["triggerer"] | account}
    if site.airflow_url:
        values["config"]["api"] = {"base_url": site.airflow_url.rstrip("/")}
    if site.airflow_url and site.ingress_class:
        url = urlsplit(site.airflow_url)
        host = {"name": url.hostname, "tls": {"enabled": url.scheme == "https", "secretName": "airflow-tls"}}
        route = {"hosts": [host], "path": url.path.rstrip("/") or "/", "pathType": "Prefix"}
        ingress = {"enabled": True, "ingressClassName": site.ingress_class, "annotations": site.ingress_annotations}
        values["ingress"] = {"apiServer": ingress | route}
    return values


def connection_variable(conn_id: str) -> str:
    return f"AIRFLOW_CONN_{conn_id.upper()}"


def _irsa(site: Site, role: Role) -> dict[str, str]:
    return {"eks.amazonaws.com/role-arn": site.s3_roles[role]}
