"""An InferenceService's replicas, and the signal that KServe scales them on.

That signal is open requests. KServe's default is CPU, which says little about a server that waits for its GPU.
"""

from slipway.cluster.api import Object
from slipway.serving.replicas import Replicas
from slipway.settings import Settings

_HEADROOM = 0.7  # A new replica takes minutes to start, so it is asked for before the others are full.


def uses_keda(settings: Settings) -> bool:
    return bool(settings.prometheus_url) and not settings.on_knative


def autoscaler_annotations(settings: Settings) -> dict[str, str]:
    return {"serving.kserve.io/autoscalerClass": "keda"} if uses_keda(settings) else {}


def scaling_fields(submission_id: str, replicas: Replicas, concurrency: int | None, settings: Settings) -> Object:
    """For `spec.predictor`. `concurrency` is what one replica was found to carry, if that is known."""
    carried = concurrency or settings.concurrency
    # Knative sleeps and wakes by itself. Otherwise the gateway does that, by stopping the service.
    fields = {"minReplicas": replicas.min if settings.on_knative else max(1, replicas.min), "maxReplicas": replicas.max}
    if settings.on_knative:  # It leaves the same headroom by itself.
        return fields | {"scaleMetric": "concurrency", "scaleTarget": carried}
    if not settings.prometheus_url:
        return fields
    series = f'slipway_requests_open{{namespace="{settings.namespace}",submission="{submission_id}"}}'
    query = f"sum(avg_over_time({series}[1m]))"
    # KEDA divides the sum by the number of replicas.
    external = {
        "metric": {"backend": "prometheus", "serverAddress": settings.prometheus_url, "query": query},
        "target": {"type": "Value", "value": str(max(1, round(_HEADROOM * carried)))},
    }
    return fields | {"autoScaling": {"metrics": [{"type": "External", "external": external}]}}


def scaling_patch(service: Object, fields: Object) -> Object | None:
    """None if it has those replicas already. A service keeps the kind of autoscaler that it was created with."""
    present = service["spec"]["predictor"]
    if all(present.get(bound) == fields[bound] for bound in ("minReplicas", "maxReplicas")):
        return None
    return {"spec": {"predictor": {name: value for name, value in fields.items() if name in present}}}
