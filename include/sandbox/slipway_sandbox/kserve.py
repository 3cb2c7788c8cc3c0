"""Stands in for KServe's controller in Standard mode: an InferenceService's pods, Service and status.

Nothing autoscales here, so a Deployment has `minReplicas`.
"""

import logging
import sys
import threading
from urllib.parse import urlsplit

from slipway.cluster.api import Cluster, ClusterError, Object, Resource
from slipway.cluster.checks import pod_of
from slipway.cluster.labels import KSERVE_SERVICE, created_at, is_going, is_stopped, label
from slipway.cluster.mirror import Mirror
from slipway.cluster.objects.manifests import PREDICTOR_PORT
from slipway_sandbox.home import Home
from slipway_sandbox.stand_ins import LOCAL_PORT, admin_cluster, with_conditions

log = logging.getLogger(__name__)
_GENERATION = "sandbox/generation"


def service_status(
    before: Object, deployment: Object, newest_pod: Object, port: str | None, refusal: str | None
) -> Object:
    failed = {"status": "False", "reason": "ReconcileFailed", "message": refusal}
    ready = failed if refusal else _readiness(deployment)
    # A crash is never cleared from here, and a failed pull never appears.
    model = before.get("modelStatus", {}) | {"transitionStatus": "UpToDate"}
    if ready["status"] != "True":
        crash = _crash(newest_pod)
        model |= crash | {"transitionStatus": "BlockedByFailedLoad" if crash else "InProgress"}
    status = before | {"conditions": with_conditions(dict.fromkeys(("PredictorReady", "Ready"), ready), before)}
    if port and (ready["status"] == "True" or "url" in before):
        status |= {"url": (url := f"http://127.0.0.1:{port}"), "address": {"url": url}}
    return status | {"modelStatus": model}


def stopped_status(before: Object) -> Object:
    stopped = {kind: {"status": "False", "reason": "Stopped"} for kind in ("PredictorReady", "Ready")}
    return before | {"conditions": with_conditions(stopped, before)}


def _readiness(deployment: Object) -> Object:
    """So one unready pod of two or three makes the whole service unready, while it still answers."""
    conditions = {(each["type"], each["status"]): each for each in deployment.get("status", {}).get("conditions", [])}
    for kind, status, ready in (
        ("ReplicaFailure", "True", "False"),
        ("Available", "False", "False"),
        ("Progressing", "False", "False"),
        ("Available", "True", "True"),
    ):
        if found := conditions.get((kind, status)):
            return {"status": ready, "reason": found["reason"], "message": found["message"]}
    return {"status": "False"}


def _crash(pod: Object) -> Object:
    """The exit of an evicted pod counts too."""
    for container in pod.get("status", {}).get("containerStatuses", []):
        ended = container["state"].get("terminated", {})
        if container["state"].get("waiting", {}).get("reason") == "CrashLoopBackOff":
            ended = container["lastState"]["terminated"]
        elif ended.get("reason") != "Error":
            continue
        said = {"message": ended["message"]} if ended.get("message") else {}
        return {"lastFailureInfo": {"reason": "ModelLoadFailed", "exitCode": ended["exitCode"], **said}}
    return {}


def _child(service: Object, annotations: dict[str, str], spec: Object) -> Object:
    """Kubernetes' garbage collector deletes it with its owner."""
    name, uid = service["metadata"]["name"], service["metadata"]["uid"]
    owner = {"apiVersion": service["apiVersion"], "kind": service["kind"], "name": name, "uid": uid, "controller": True}
    metadata = {"name": f"{name}-predictor", "labels": _labels(service), "ownerReferences": [owner]}
    return {"metadata": metadata | {"annotations": annotations}, "spec": spec}


def _labels(service: Object) -> dict[str, str]:
    own: dict[str, str] = service["metadata"].get("labels", {}) | service["spec"]["predictor"].get("labels", {})
    return own | _selector(service) | {KSERVE_SERVICE: service["metadata"]["name"], "component": "predictor"}


def _selector(service: Object) -> dict[str, str]:
    return {"app": f"isvc.{service['metadata']['name']}-predictor"}


def deployment_for(service: Object) -> Object:
    predictor = service["spec"]["predictor"]
    metadata = {"labels": _labels(service), "annotations": predictor.get("annotations", {})}
    spec = {
        "replicas": max(1, predictor.get("minReplicas", 1)),
        "selector": {"matchLabels": _selector(service)},
        "template": {"metadata": metadata, "spec": pod_of(service)["spec"]},
    }
    return _child(service, {_GENERATION: str(service["metadata"]["generation"])}, spec)


def address_for(service: Object) -> Object:
    """One that is made again has the same port, as it would have the same DNS name."""
    port = urlsplit(service.get("status", {}).get("url", "")).port
    spec = {"clusterIP": "None", "selector": _selector(service), "ports": [{"port": 80, "targetPort": PREDICTOR_PORT}]}
    return _child(service, {LOCAL_PORT: str(port)} if port else {}, spec)


class Controller:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._changed = cluster, threading.Event()
        self._deployments_path = f"/apis/apps/v1/namespaces/{cluster.namespace}/deployments"
        paths = (
            *map(cluster.path, (Resource.INFERENCE_SERVICE, Resource.SERVICE, Resource.POD)),
            self._deployments_path,
        )
        self._mirrors = [Mirror(cluster, path, lambda _: self._changed.set()) for path in paths]

    def run(self) -> None:
        while True:
            self._changed.wait(2)
            self._changed.clear()
            if any(mirror.objects is None for mirror in self._mirrors):
                continue
            services, addresses, pods, deployments = (list((each.objects or {}).values()) for each in self._mirrors)
            for service in services:
                its_pods = [pod for pod in pods if label(pod, KSERVE_SERVICE) == service["metadata"]["name"]]
                try:
                    if not is_going(service):
                        self._reconcile(service, _owned(deployments, service), _owned(addresses, service), its_pods)
                except ClusterError as error:
                    log.info("%s", error.message)

    def _reconcile(self, service: Object, deployment: Object, address: Object, pods: list[Object]) -> None:
        port, before = address.get("metadata", {}).get("annotations", {}).get(LOCAL_PORT), service.get("status", {})
        if is_stopped(service):
            status = stopped_status(before)
            if deployment:
                self._cluster.call("DELETE", f"{self._deployments_path}/{deployment['metadata']['name']}")
            if address:
                self._cluster.delete(Resource.SERVICE, address)
        else:
            refusal = self._make_children(service, deployment, address) or _missing_autoscaler(service)
            status = service_status(before, deployment, max(pods, key=created_at, default={}), port, refusal)
        if status != before:
            update = {"metadata": {"resourceVersion": service["metadata"]["resourceVersion"]}, "status": status}
            path = self._cluster.path(Resource.INFERENCE_SERVICE, service["metadata"]["name"], "status")
            self._cluster.call("PATCH", path, update)

    def _make_children(self, service: Object, deployment: Object, address: Object) -> str | None:
        """Returns why they cannot be made."""
        if "containers" not in service["spec"]["predictor"]:
            return "The sandbox runs a custom container, and nothing else."
        wanted = deployment_for(service)
        try:
            if not deployment:
                self._cluster.call("POST", self._deployments_path, wanted)
            elif deployment["metadata"]["annotations"][_GENERATION] != wanted["metadata"]["annotations"][_GENERATION]:
                self._cluster.call("PATCH", f"{self._deployments_path}/{wanted['metadata']['name']}", wanted)
            if not address:
                self._cluster.create(Resource.SERVICE, address_for(service))
        except ClusterError as error:
            if error.retryable:
                raise
            return error.message
        return None


def _owned(children: list[Object], service: Object) -> Object:
    for child in children:
        if any(owner["uid"] == service["metadata"]["uid"] for owner in child["metadata"].get("ownerReferences", [])):
            return child
    return {}


def _missing_autoscaler(service: Object) -> str | None:
    asks_for_keda = service["metadata"].get("annotations", {}).get("serving.kserve.io/autoscalerClass") == "keda"
    return 'no matches for kind "ScaledObject" in version "keda.sh/v1alpha1"' if asks_for_keda else None


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    Controller(admin_cluster(Home(sys.argv[1]))).run()
