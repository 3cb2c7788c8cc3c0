from datetime import UTC, datetime, timedelta

import pytest

from slipway.cluster.state.status import Phase, judge_health, judge_quantizer, judge_service, service_url
from slipway.core.errors import Code, SlipwayError
from slipway.settings import Settings

THEN = "2026-01-01T00:00:00Z"
SETTINGS = Settings(schedule_timeout_s=1000, pull_timeout_s=500)
RUNNING = {"running": {"startedAt": THEN}}
READY = {"conditions": [{"type": "Ready", "status": "True"}], "url": "http://out", "address": {"url": "http://in"}}


def pod(state=None, *, last=None, ready=False, placed=True, name="kserve-container", **status):
    conditions = [
        {"type": "PodScheduled", "status": str(placed), "lastTransitionTime": THEN, "message": "Insufficient gpu"},
        {"type": "Ready", "status": str(ready)},
    ]
    containers = [{"name": name, "state": state, "lastState": last or {}}] if state else []
    return {
        "metadata": {"creationTimestamp": THEN},
        "spec": {"containers": [{"image": "i:1"}]},
        "status": {"conditions": conditions, "containerStatuses": containers, **status},
    }


def waiting(reason, message=""):
    return {"waiting": {"reason": reason, "message": message}}


def ended(exit_code, code=None, reason="Error"):
    words = SlipwayError(code, "Found.", "Do.").at("x").as_log_line() if code else "Traceback"
    return {"terminated": {"exitCode": exit_code, "reason": reason, "message": f"noise\n{words}\n"}}


def crashed(*how):
    return pod(waiting("CrashLoopBackOff"), last=ended(*how))


def outcome(state):
    return state.error.code if state.error else state.phase


def at(seconds):
    return datetime(2026, 1, 1, tzinfo=UTC) + timedelta(seconds=seconds)


EVICTED = pod(ended(137), phase="Failed", reason="Evicted", message="The node was low on ephemeral-storage.")
NO_KEDA = {
    "conditions": [
        {"type": "Ready", "status": "False", "reason": "ReconcileFailed", "message": "no", "lastTransitionTime": THEN}
    ]
}
SERVICES = {
    "no status yet": (None, [], 1, Phase.STARTING),
    "no pod ever": (None, [], 501, Code.CLUSTER_NOT_READY),
    "ready": (READY, [pod(RUNNING, ready=True)], 1, Phase.DONE),
    "stale Ready": (READY, [pod(RUNNING)], 1, Phase.STARTING),
    "pod ready before KServe says so": ({}, [pod(RUNNING, ready=True)], 1, Phase.STARTING),
    "KServe never says so": ({}, [pod(RUNNING, ready=True)], 301, Code.CLUSTER_NOT_READY),
    "queued": ({}, [pod(placed=False)], 999, Phase.QUEUED),
    "queued too long": ({}, [pod(placed=False)], 1001, Code.NO_CAPACITY),
    "pulling": ({}, [pod(waiting("ContainerCreating"))], 499, Phase.STARTING),
    "pulling too long": ({}, [pod(waiting("ContainerCreating"))], 501, Code.IMAGE_UNAVAILABLE),
    "no such image": ({}, [pod(waiting("ErrImagePull", "not found"))], 1, Code.IMAGE_UNAVAILABLE),
    "registry busy": ({}, [pod(waiting("ErrImagePull", "429 Too Many Requests"))], 1, Phase.STARTING),
    "no Secret": ({}, [pod(waiting("CreateContainerConfigError"))], 1, Code.CLUSTER_NOT_READY),
    "crash loop": ({}, [crashed(1)], 1, Code.MODEL_CRASHED),
    "out of memory": ({}, [crashed(137, None, "OOMKilled")], 1, Code.MODEL_CRASHED),
    "killed from outside": ({}, [crashed(137)], 1, Code.INTERNAL_ERROR),
    "S3 away at start-up": ({}, [crashed(3, Code.STORAGE_UNAVAILABLE)], 1, Code.STORAGE_UNAVAILABLE),
    "never ready": ({}, [pod(RUNNING)], 301, Code.CLUSTER_NOT_READY),
    "evicted and replaced": ({}, [pod(ended(1), phase="Failed"), pod(RUNNING)], 1, Phase.STARTING),
    "evicted, and its replacement is ready": (READY, [EVICTED, pod(RUNNING, ready=True)], 1, Phase.DONE),
    "evicted, which KServe takes for a crash": (
        {"modelStatus": {"lastFailureInfo": {"reason": "ModelLoadFailed", "exitCode": 137}}},
        [EVICTED],
        1,
        Phase.STARTING,
    ),
    "evicted again and again": ({}, [*[EVICTED] * 3, pod(RUNNING)], 1, Code.CLUSTER_NOT_READY),
    "KServe fails for a moment": (NO_KEDA, [pod(RUNNING)], 10, Phase.STARTING),
    "KServe goes on failing": (NO_KEDA, [pod(RUNNING, ready=True)], 31, Code.CLUSTER_NOT_READY),
    "Knative finds no image": (
        {"conditions": [{"type": "Ready", "status": "False", "message": 'Unable to fetch image "i:1"'}]},
        [],
        1,
        Code.IMAGE_UNAVAILABLE,
    ),
    "Knative removed the crashed pod": (
        {"modelStatus": {"lastFailureInfo": {"reason": "ModelLoadFailed"}}},
        [],
        1,
        Code.MODEL_CRASHED,
    ),
}


@pytest.mark.parametrize("situation", SERVICES)
def test_a_services_outcome_is_known_as_soon_as_it_can_be(situation):
    status, pods, seconds, expected = SERVICES[situation]
    service = {"metadata": {"creationTimestamp": THEN}} | ({} if status is None else {"status": status})
    assert outcome(judge_service(service, pods, 300, at(seconds), SETTINGS)) is expected


@pytest.mark.parametrize(
    ("found", "expected"),
    [
        (pod(RUNNING, name="base"), Phase.STARTING),
        (pod(phase="Succeeded"), Phase.DONE),
        (pod(ended(1, Code.BAD_WEIGHTS), name="base", phase="Failed"), Code.BAD_WEIGHTS),
        (pod(ended(1), name="base", phase="Failed"), Code.INTERNAL_ERROR),
        (pod(phase="Failed", reason="DeadlineExceeded"), Code.INTERNAL_ERROR),
    ],
)
def test_a_quantizers_failure_is_the_submitters_only_if_it_says_so(found, expected):
    assert outcome(judge_quantizer(found, at(1), SETTINGS)) is expected


def test_health_goes_by_the_pods_whatever_kserve_says():
    def is_healthy(kserve_says, *pods):
        status = READY | {"conditions": [{"type": "Ready", "status": kserve_says}]}
        return judge_health(
            {"metadata": {"creationTimestamp": THEN}, "status": status}, list(pods), at(1), SETTINGS
        ).ready

    assert is_healthy("False", crashed(1), pod(placed=False), EVICTED, pod(RUNNING, ready=True))
    assert not is_healthy("True", pod(RUNNING), EVICTED)


def test_the_address_is_the_clusters_unless_airflow_is_outside():
    urls = [
        service_url({"status": READY}, Settings(service_address=where, cluster_local=False))
        for where in ("cluster", "ingress")
    ]
    assert urls == ["http://in", "http://out"]
