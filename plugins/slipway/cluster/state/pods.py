"""Plain facts from a pod's status."""

from slipway.cluster.api import Object
from slipway.cluster.labels import is_going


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
