"""What a submission's pods are doing right now, and what they have logged."""

import re

from slipway.cluster.api import Cluster, Object, Resource
from slipway.cluster.labels import ROLE, label, selector
from slipway.cluster.objects.manifests import PREDICTOR_CONTAINER, QUANTIZER_CONTAINER
from slipway.cluster.state.pods import is_ready
from slipway.pod_main import DOWNLOADED, PROGRESS
from slipway.settings import Settings

_PROGRESS = re.compile(PROGRESS.replace("%s", r"[\d.]+ \w+").replace("%.0f", r"\d+"))
_RECENT_LINES = 200


def pod_logs(cluster: Cluster, submission_id: str, settings: Settings, lines: int) -> dict[str, str]:
    """By pod, oldest first."""
    return {pod["metadata"]["name"]: _log(cluster, pod, lines) for pod in _pods(cluster, submission_id, settings)}


def activities(cluster: Cluster, submission_id: str, settings: Settings) -> list[str]:
    pods = [
        pod for pod in _pods(cluster, submission_id, settings) if pod["status"].get("phase") in ("Pending", "Running")
    ]
    return [said for pod in pods if (said := _activity(cluster, pod, settings))]


def _activity(cluster: Cluster, pod: Object, settings: Settings) -> str | None:
    role = label(pod, ROLE)
    if not pod["spec"].get("nodeName"):
        needs_gpu = settings.gpu_resource in pod["spec"]["containers"][0].get("resources", {}).get("limits", {})
        why = next((each["message"] for each in pod["status"].get("conditions", []) if each.get("message")), "")
        return f"The {role} is queued for a {'GPU' if needs_gpu else 'node'}. {why}".strip()
    if pod["status"]["phase"] == "Pending":
        return f"The {role} has a node, and is pulling its image."
    if role == "quantizer":
        progress = _PROGRESS.findall(_log(cluster, pod, _RECENT_LINES))
        return f"Quantizing: {progress[-1]}." if progress else "The quantizer is starting."
    if role != "predictor" or is_ready(pod):
        return None
    is_downloaded = DOWNLOADED.partition("%")[0] in _log(cluster, pod, 10_000)
    return "The predictor is loading the model." if is_downloaded else "The predictor is downloading the model."


def _pods(cluster: Cluster, submission_id: str, settings: Settings) -> list[Object]:
    pods = cluster.find(Resource.POD, selector(settings, submission_id))
    return sorted(pods, key=lambda pod: pod["metadata"]["creationTimestamp"])


def _log(cluster: Cluster, pod: Object, lines: int) -> str:
    ours = (
        each["name"] for each in pod["spec"]["containers"] if each["name"] in (PREDICTOR_CONTAINER, QUANTIZER_CONTAINER)
    )
    return cluster.log(pod["metadata"]["name"], next(ours, ""), lines=lines)
