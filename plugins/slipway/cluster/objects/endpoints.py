"""An endpoint in the cluster: a Service that leads to the gateway, and disruption budgets for its submissions.

With a budget, a node's drain or an autoscaler cannot evict all of a service's replicas at once.
"""

from slipway.cluster.api import Object
from slipway.cluster.labels import INSTALLATION, MANAGED, ROLE, label, selector
from slipway.settings import Settings

_GENERATION = "slipway/generation"
_GATEWAY_PORT = 8080


def disruption_budget(service_name: str, submission_id: str, settings: Settings) -> Object:
    """One for each service, and not for each endpoint: Kubernetes never evicts a pod that two budgets select."""
    metadata = {"name": service_name, "labels": settings.labels | MANAGED | selector(settings, submission_id)}
    spec = {
        "minAvailable": 1,
        "selector": {"matchLabels": selector(settings, submission_id) | {ROLE: "predictor"}},
        "unhealthyPodEvictionPolicy": "AlwaysAllow",
    }
    return {"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": metadata, "spec": spec}


def service_name(endpoint: str) -> str:
    return f"{endpoint}-endpoint"


def endpoint_service(name: str, generation: int, settings: Settings) -> Object:
    metadata = {
        "name": service_name(name),
        "labels": settings.labels | MANAGED | selector(settings) | {ROLE: "endpoint"},
        # With this, every change is a write, which makes a slower writer's stale patch fail.
        "annotations": settings.annotations | settings.endpoint_annotations | {_GENERATION: str(generation)},
    }
    spec = {
        "type": settings.endpoint_type,
        "selector": {ROLE: "gateway"},
        "ports": [{"name": "http", "protocol": "TCP", "port": 80, "targetPort": _GATEWAY_PORT}],
    }
    return {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec}


def is_ours(service: Object, settings: Settings) -> bool:
    return (label(service, INSTALLATION), label(service, ROLE)) == (settings.installation, "endpoint")


def repair_patch(found: Object, wanted: Object) -> Object | None:
    """None if the Service is as it should be. What the cluster or its operators have added is left alone."""
    spec, wanted_spec = found["spec"], wanted["spec"]
    ports_are_right = any(wanted_spec["ports"][0].items() <= port.items() for port in spec.get("ports", []))
    if (
        ports_are_right
        and (spec["type"], spec.get("selector")) == (wanted_spec["type"], wanted_spec["selector"])
        and wanted["metadata"]["annotations"].items() <= found["metadata"].get("annotations", {}).items()
    ):
        return None
    changes = wanted_spec | {"selector": dict.fromkeys(spec.get("selector", {})) | wanted_spec["selector"]}
    if ports_are_right:
        del changes["ports"]  # Writing them again could give a load balancer another node port.
    return {"metadata": wanted["metadata"], "spec": changes}


def endpoint_url(service: Object) -> str | None:
    """None while a load balancer has no address yet."""
    if service["spec"]["type"] != "LoadBalancer":
        return "http://{name}.{namespace}.svc".format_map(service["metadata"])
    for ingress in service.get("status", {}).get("loadBalancer", {}).get("ingress", []):
        host, port = ingress.get("hostname") or ingress["ip"], ingress.get("ports", [{"port": 80}])[0]["port"]
        return f"http://{f'[{host}]' if ':' in host else host}{'' if port == 80 else f':{port}'}"
    return None
