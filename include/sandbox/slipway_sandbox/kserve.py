"""Stands in for KServe's controller: `minReplicas` pods for each InferenceService, and status as KServe reports it.

A service's own address is that of its first replica.
"""

import copy
import logging
import sys
import threading
from collections import defaultdict
from urllib.parse import urlsplit

from slipway.cluster.api import Cluster, ClusterError, Object, Resource
from slipway.cluster.checks import pod_of
from slipway.cluster.labels import KSERVE_SERVICE
from slipway_sandbox.home import Home, free_port
from slipway_sandbox.mirror import Mirror, admin_cluster, with_conditions

log = logging.getLogger(__name__)

DECLARED_PORT = "sandbox/declared-port"
_REPLICA = "sandbox/replica"


def port_of(pod: Object) -> int:
    return int(pod["spec"]["containers"][0]["ports"][0]["containerPort"])


def _replica(pod: Object) -> int:
    return int(pod["metadata"].get("annotations", {}).get(_REPLICA, 0))


def _owner(pod: Object) -> str | None:
    owners = pod["metadata"].get("ownerReferences", [])
    return next((owner["uid"] for owner in owners if owner["kind"] == "InferenceService"), None)


def predictor_pod(service: Object, port: int, replica: int) -> Object:
    """All pods share this machine's loopback, so each gets a port of its own, in PORT as Knative would."""
    pod, metadata = copy.deepcopy(pod_of(service)), service["metadata"]
    owner = {"apiVersion": "serving.kserve.io/v1beta1", "kind": "InferenceService", "controller": True}
    pod["metadata"] = {
        "name": f"{metadata['name']}-predictor-{metadata['uid'][:5]}{f'-{replica}' if replica else ''}",
        "labels": metadata.get("labels", {}) | {KSERVE_SERVICE: metadata["name"], "component": "predictor"},
        "annotations": service["spec"]["predictor"].get("annotations", {}) | {_REPLICA: str(replica)},
        "ownerReferences": [owner | {"name": metadata["name"], "uid": metadata["uid"]}],
    }
    container = pod["spec"]["containers"][0]
    pod["metadata"]["annotations"][DECLARED_PORT] = str(container.get("ports", [{}])[0].get("containerPort"))
    container["ports"] = [{"containerPort": port}]
    container.setdefault("env", []).append({"name": "PORT", "value": str(port)})
    if "httpGet" in container.get("readinessProbe", {}):
        container["readinessProbe"]["httpGet"]["port"] = port
    return pod


def service_status(before: Object, pod: Object | None, port: int, refusal: str | None = None) -> Object:
    status = (pod or {}).get("status", {})
    ready = any(each["type"] == "Ready" and each["status"] == "True" for each in status.get("conditions", []))
    condition = {"status": "True"} if ready else {"status": "False", "reason": "MinimumReplicasUnavailable"}
    condition |= {"message": refusal} if refusal else {}
    # As in KServe, a crash is never cleared from here, and a failed pull never appears.
    model = before.get("modelStatus", {}) | {"transitionStatus": "UpToDate" if ready else "InProgress"}
    for container in status.get("containerStatuses", []):
        if ended := container.get("lastState", {}).get("terminated"):
            info = {"reason": "ModelLoadFailed", "message": ended.get("message", ""), "exitCode": ended["exitCode"]}
            model |= {"lastFailureInfo": info} | ({} if ready else {"transitionStatus": "BlockedByFailedLoad"})
    if refusal:
        model["transitionStatus"] = "InvalidSpec"
    url = f"http://127.0.0.1:{port}"
    return ({"url": url, "address": {"url": url}} if ready or "url" in before else {}) | {
        "conditions": with_conditions(dict.fromkeys(("PredictorReady", "Ready"), condition), before),
        "modelStatus": model,
    }


def _reconcile(cluster: Cluster, service: Object, pods: list[Object], taken: set[int]) -> None:
    before, predictor, refusal = service.get("status", {}), service["spec"]["predictor"], None
    replicas, wanted = {_replica(pod): pod for pod in pods}, range(max(1, predictor.get("minReplicas", 1)))
    for replica, pod in replicas.items():
        is_unwanted = replica not in wanted or pod["status"].get("phase") == "Failed"
        if is_unwanted and "deletionTimestamp" not in pod["metadata"]:
            cluster.delete(Resource.POD, pod)
    first = replicas.get(0)
    port = port_of(first) if first else urlsplit(before.get("url", "")).port or free_port(taken)
    taken.add(port)
    for replica in sorted(set(wanted) - replicas.keys()):
        taken.add(own_port := free_port(taken) if replica else port)
        try:
            if "containers" in predictor:
                cluster.create(Resource.POD, predictor_pod(service, own_port, replica))
            else:
                refusal = "The sandbox runs a custom container, and nothing else."
        except ClusterError as error:
            if error.retryable:
                raise
            refusal = None if replica else error.message
    if (status := service_status(before, first, port, refusal)) != before:
        update = {"metadata": {"resourceVersion": service["metadata"]["resourceVersion"]}, "status": status}
        cluster.call("PATCH", cluster.path(Resource.INFERENCE_SERVICE, service["metadata"]["name"], "status"), update)


def main(home: Home) -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    cluster, changed = admin_cluster(home), threading.Event()
    services, pods = (
        Mirror(cluster, cluster.path(kind), changed) for kind in (Resource.INFERENCE_SERVICE, Resource.POD)
    )
    while True:
        changed.wait(2)
        changed.clear()
        if (wanted := services.objects) is None or pods.objects is None:
            continue
        by_owner: dict[str, list[Object]] = defaultdict(list)
        for pod in pods.objects.values():
            if owner := _owner(pod):
                by_owner[owner].append(pod)
        taken = {port_of(pod) for owned in by_owner.values() for pod in owned}
        for uid in wanted.keys() | by_owner.keys():
            try:
                if uid in wanted:
                    _reconcile(cluster, wanted[uid], by_owner[uid], taken)
                    continue
                for pod in by_owner[uid]:
                    if "deletionTimestamp" not in pod["metadata"]:
                        cluster.delete(Resource.POD, pod)  # The garbage collector's job.
            except ClusterError as error:
                log.info("%s", error.message)


if __name__ == "__main__":
    main(Home(sys.argv[1]))
