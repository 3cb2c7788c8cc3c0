"""Facts from pods' statuses: which are ready, and how long each has held its GPUs.

A pod holds its GPUs from being placed on a node, so pulling its image counts.
"""

from collections import defaultdict
from collections.abc import Iterable
from datetime import datetime, timedelta

from slipway.accounts.usage import PodLifetime
from slipway.cluster.api import Object
from slipway.cluster.labels import KNATIVE_REVISION, KSERVE_SERVICE, ROLE, SUBMISSION, attempt_of, is_going, label
from slipway.serving.gateway_config import GatewayConfig
from slipway.serving.service import Replicas
from slipway.settings import Settings

_HALF_SECOND = timedelta(seconds=0.5)  # Kubernetes rounds its times down to the second.


def lacks_a_node(pod: Object) -> bool:
    return condition_of(pod, "PodScheduled").get("status") == "False"


def is_ready(pod: Object) -> bool:
    return not is_going(pod) and passes_its_probe(pod)


def passes_its_probe(pod: Object) -> bool:
    return condition_of(pod, "Ready").get("status") == "True"


def is_finished(pod: Object) -> bool:
    return pod.get("status", {}).get("phase") in ("Succeeded", "Failed")


def live_pods(pods: list[Object]) -> list[Object]:
    return [pod for pod in pods if not (is_going(pod) or is_finished(pod))]


def condition_of(found: Object, kind: str) -> Object:
    return next((each for each in found.get("status", {}).get("conditions", []) if each["type"] == kind), {})


def container_status(pod: Object, name: str) -> Object:
    return next((each for each in pod.get("status", {}).get("containerStatuses", []) if each["name"] == name), {})


def lifetimes(pods: Iterable[Object], settings: Settings | GatewayConfig) -> list[PodLifetime]:
    return [found for pod in pods if (found := _lifetime(pod, settings))]


def _lifetime(pod: Object, settings: Settings | GatewayConfig) -> PodLifetime | None:
    status, role, submission_id = pod.get("status", {}), label(pod, ROLE), label(pod, SUBMISSION)
    if not (submission_id and status.get("startTime") and role in ("quantizer", "predictor")):
        return None
    limits = (container.get("resources", {}).get("limits", {}) for container in pod["spec"]["containers"])
    gpus = sum(int(each.get(settings.gpu_resource, 0)) for each in limits)
    # Where nothing has a GPU, each pod counts as one, as it does in the quotas.
    if not (gpus := gpus or int(settings.predictor_device == "cpu")):
        return None
    ended = _time(_end(status)) if is_finished(pod) else None
    return PodLifetime(pod["metadata"]["uid"], submission_id, str(role), gpus, _time(status["startTime"]), ended)


def _end(status: Object) -> str:
    """An evicted pod may have no container that says when it ended."""
    states = (container.get("state", {}) for container in status.get("containerStatuses", []))
    finished = [time for state in states if (time := state.get("terminated", {}).get("finishedAt"))]
    changed = [time for condition in status.get("conditions", []) if (time := condition.get("lastTransitionTime"))]
    return str(max([status["startTime"], *(finished or changed)]))


def _time(timestamp: str) -> datetime:
    return datetime.fromisoformat(timestamp) + _HALF_SECOND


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
