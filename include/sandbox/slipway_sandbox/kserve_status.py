"""An InferenceService's status, by the rules of KServe's Standard mode."""

from slipway.cluster.api import Object
from slipway_sandbox.stand_ins import with_conditions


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
