"""The disruption budget of a service that an endpoint leads to. A drain or an autoscaler may not evict its last pod."""

from slipway.cluster.api import Object
from slipway.cluster.labels import MANAGED, ROLE, selector
from slipway.settings import Settings


def disruption_budget(service_name: str, submission_id: str, settings: Settings) -> Object:
    """One for each service, and not for each endpoint: Kubernetes never evicts a pod that two budgets select."""
    metadata = {"name": service_name, "labels": settings.labels | MANAGED | selector(settings, submission_id)}
    spec = {
        "minAvailable": 1,
        "selector": {"matchLabels": selector(settings, submission_id) | {ROLE: "predictor"}},
        "unhealthyPodEvictionPolicy": "AlwaysAllow",
    }
    return {"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": metadata, "spec": spec}
