"""A service's replicas, as its pods show them."""

from collections import defaultdict

from slipway.cluster.api import Object
from slipway.cluster.labels import KNATIVE_REVISION, KSERVE_SERVICE, attempt_of, label
from slipway.cluster.state.pods import is_finished, is_ready
from slipway.serving.replicas import Replicas


def by_service(pods: list[Object]) -> defaultdict[tuple[str | None, int | None], list[Object]]:
    """By the service's name and the attempt."""
    grouped: defaultdict[tuple[str | None, int | None], list[Object]] = defaultdict(list)
    for pod in pods:
        grouped[label(pod, KSERVE_SERVICE), attempt_of(pod)].append(pod)
    return grouped


def ready_revision(service: Object) -> str | None:
    """Only Knative has revisions."""
    predictor = service.get("status", {}).get("components", {}).get("predictor", {})
    revision: str | None = predictor.get("latestReadyRevision")
    return revision


def is_scaled_to(replicas: Replicas, service: Object, pods: list[Object]) -> bool:
    """Enough are ready, and those that were too many have given their GPUs back."""
    ready = [pod for pod in pods if is_ready(pod) and _is_current(pod, replicas, service)]
    return len(ready) >= replicas.min and sum(not is_finished(pod) for pod in pods) <= replicas.max


def _is_current(pod: Object, replicas: Replicas, service: Object) -> bool:
    """Under Knative, new bounds make a new revision. The pods of the one before are about to go."""
    if not (revision := label(pod, KNATIVE_REVISION)):
        return True
    annotations = pod["metadata"].get("annotations", {})
    bounds = [annotations.get(f"autoscaling.knative.dev/{bound}-scale") for bound in ("min", "max")]
    return revision == ready_revision(service) and bounds == [str(replicas.min), str(replicas.max)]
