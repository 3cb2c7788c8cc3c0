"""How long a pod has held its GPUs: from being placed on a node, image pull included, until its container ends."""

from collections.abc import Iterable
from datetime import datetime, timedelta

from slipway.accounts.usage import PodLifetime
from slipway.cluster.api import Object
from slipway.cluster.labels import ROLE, SUBMISSION, label
from slipway.cluster.state.pods import is_finished
from slipway.settings import Settings

_HALF_SECOND = timedelta(seconds=0.5)  # Kubernetes rounds its times down to the second.


def lifetimes(pods: Iterable[Object], settings: Settings) -> list[PodLifetime]:
    return [found for pod in pods if (found := _lifetime(pod, settings))]


def _lifetime(pod: Object, settings: Settings) -> PodLifetime | None:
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
