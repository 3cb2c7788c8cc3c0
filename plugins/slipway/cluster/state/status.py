"""Reads the status of pods and services: is the outcome known, and whose fault is it?"""

import re
from dataclasses import dataclass
from datetime import datetime
from enum import Enum

from slipway.cluster.api import ClusterError, Object
from slipway.cluster.labels import ROLE, created_at, is_going, label
from slipway.cluster.objects.manifests import PREDICTOR_CONTAINER, QUANTIZER_CONTAINER
from slipway.cluster.state.exits import (
    NotReadyError,
    explain_inspector_exit,
    explain_predictor_exit,
    explain_quantizer_exit,
)
from slipway.cluster.state.pods import condition_of, container_status, is_finished, is_ready, live_pods
from slipway.core.errors import REPRODUCE_REMEDY, Code, Failure, SlipwayError
from slipway.core.text import printable, shorten
from slipway.serving.service import Health
from slipway.settings import Settings

_TRANSIENT_PULL_ERROR = re.compile(
    r"qps exceeded|rate limit|too ?many ?requests|quota exceeded|unavailable|timeout|account limit|bad gateway", re.I
)
_NO_DEADLINE_S = 2**31
_REFUSED_S = 30  # KServe also gives up for a moment when a webhook is briefly away.
_MOST_EVICTIONS = 3
_PERMANENT_PULL_ERROR = re.compile(
    r"not found|manifest unknown|does not exist|unauthorized|denied|forbidden|no basic auth|no match for platform", re.I
)
_PULL_ERRORS = ("ErrImagePull", "ImagePullBackOff")
NO_POD_IS_READY = "No pod is ready."
_FIX_IMAGE = "Check the image's name and the pull secrets, then retry."


class Phase(Enum):
    QUEUED = "queued"
    """No node has room, and that may last."""
    STARTING = "starting"
    DONE = "done"
    FAILED = "failed"


@dataclass(frozen=True)
class State:
    phase: Phase
    error: SlipwayError | None = None

    @property
    def known(self) -> bool:
        return self.phase in (Phase.DONE, Phase.FAILED)


def _failed(code: Code, message: str, remedy: str) -> State:
    return State(Phase.FAILED, SlipwayError(code, message, remedy))


def judge_quantizer(pod: Object, now: datetime, settings: Settings) -> State:
    """Judges an inspector too, since both run once and end."""
    status = pod.get("status", {})
    if status.get("phase") == "Succeeded":
        return State(Phase.DONE)
    ended = container_status(pod, QUANTIZER_CONTAINER).get("state", {}).get("terminated")
    if status.get("phase") == "Failed" or (ended and ended["exitCode"]):
        exit_reason = f"{ended.get('reason', 'Error')}, exit code {ended['exitCode']}" if ended else "no reason given"
        how = ": ".join(filter(None, [status.get("reason") or exit_reason, status.get("message")]))
        explain = explain_inspector_exit if label(pod, ROLE) == "inspector" else explain_quantizer_exit
        return State(Phase.FAILED, explain((ended or {}).get("message", ""), how))
    return _judge_start(pod, QUANTIZER_CONTAINER, now, settings)


def judge_service(
    service: Object,
    pods: list[Object],
    running_s: int,
    now: datetime,
    settings: Settings,
    since: datetime | None = None,
) -> State:
    """Of one that is starting. It reads the pods too, since KServe's status can be stale, and omits failed pulls.

    `since` is when the wait for a shared service began, which may have slept until then.
    """
    live, said = live_pods(pods), condition_of(service, "Ready")
    if any(map(is_ready, live)) and said.get("status") == "True" and service_url(service, settings):
        return State(Phase.DONE)
    if said.get("reason") == "ReconcileFailed" and _age(said.get("lastTransitionTime"), now) > _REFUSED_S:
        message = f"KServe could not make a part of the service: {shorten(said.get('message', ''), 800)}"
        remedy = "Run `slipway doctor`, and install or enable what KServe names. Then retry."
        return State(Phase.FAILED, SlipwayError(Code.CLUSTER_NOT_READY, message, remedy, permanent=True))
    # An evicted pod stays listed beside its replacement, and says nothing about the model.
    if len(evicted := list(filter(is_finished, pods))) >= _MOST_EVICTIONS and not any(map(is_ready, live)):
        why = max(evicted, key=created_at)["status"].get("message", "")
        message = f"The predictor was evicted {len(evicted)} times. {why}".strip()
        return _failed(Code.CLUSTER_NOT_READY, message, "Check the nodes' disk and memory, then retry.")
    if live:
        return _judge_pods(live, running_s, now, settings)
    if since and (now - since).total_seconds() < settings.pull_timeout_s:
        return State(Phase.STARTING)
    return _judge_podless(service, pods, now, settings)


def judge_health(
    service: Object | None, pods: list[Object], now: datetime, settings: Settings, *, may_sleep: bool = False
) -> Health:
    """Of a service that has been deployed."""
    if service is None or is_going(service):
        return Health(ready=False, reason="The service was deleted.", at=now)
    found = health_of_pods(pods, now, settings, may_sleep=may_sleep)
    if found is None and may_sleep:
        return asleep(now)
    return found or _unhealthy(_judge_podless(service, pods, now, settings), now)


def health_of_pods(pods: list[Object], now: datetime, settings: Settings, *, may_sleep: bool = False) -> Health | None:
    """None if there are none. One that is ready is enough, though KServe says `Ready=False` until most are."""
    if any(map(is_ready, live := live_pods(pods))):
        return Health(ready=True, reason=None, at=now)
    if not live:
        return None
    state = _judge_pods(live, _NO_DEADLINE_S, now, settings)
    return asleep(now, waking=True) if may_sleep and not state.error else _unhealthy(state, now)


def asleep(now: datetime, *, waking: bool = False) -> Health:
    return Health(ready=True, reason=None, at=now, asleep=True, waking=waking)


def _unhealthy(state: State, now: datetime) -> Health:
    waiting = "Its pod is waiting for a node or for quota." if state.phase is Phase.QUEUED else NO_POD_IS_READY
    return Health(ready=False, reason=printable(state.error.message) if state.error else waiting, at=now)


def service_url(service: Object, settings: Settings) -> str | None:
    status = service.get("status", {})
    url: str | None = (status.get("address", {}) if settings.service_address == "cluster" else status).get("url")
    # Some versions of KServe put the predict path in the address.
    return url and url.partition("/v1/models/")[0]


def is_retrying_pull(pod: Object) -> bool:
    return container_status(pod, QUANTIZER_CONTAINER).get("state", {}).get("waiting", {}).get("reason") in _PULL_ERRORS


def find_crash(pod: Object) -> SlipwayError | None:
    container = container_status(pod, PREDICTOR_CONTAINER)
    ended = container.get("state", {}).get("terminated") or container.get("lastState", {}).get("terminated")
    if not ended:
        return None
    out_of_memory = ended.get("reason") == "OOMKilled"
    return explain_predictor_exit(ended.get("message", ""), ended["exitCode"], out_of_memory=out_of_memory)


def _judge_pods(live: list[Object], running_s: int, now: datetime, settings: Settings) -> State:
    states = [_judge_predictor(pod, running_s, now, settings) for pod in live]
    return min(states, key=lambda state: (Phase.FAILED, Phase.STARTING, Phase.QUEUED).index(state.phase))


def _judge_predictor(pod: Object, running_s: int, now: datetime, settings: Settings) -> State:
    if crash := find_crash(pod):
        return State(Phase.FAILED, crash)
    running = container_status(pod, PREDICTOR_CONTAINER).get("state", {}).get("running")
    if not running or _age(running["startedAt"], now) <= running_s:
        return _judge_start(pod, PREDICTOR_CONTAINER, now, settings)
    if condition_of(pod, "Ready").get("status") == "True":
        message = "The predictor is ready, but KServe does not report its service as ready, with an address."
        return _failed(Code.CLUSTER_NOT_READY, message, "Check KServe's controller and ingress, then retry.")
    return State(Phase.FAILED, NotReadyError(running_s))


def _judge_start(pod: Object, name: str, now: datetime, settings: Settings) -> State:
    placed = condition_of(pod, "PodScheduled")
    if placed.get("status") != "True":
        if (now - created_at(pod)).total_seconds() <= settings.schedule_timeout_s:
            return State(Phase.QUEUED if placed else Phase.STARTING)
        message = f"No node had room for {settings.schedule_timeout_s} s: {placed.get('message', 'no reason given')}"
        return _failed(Code.NO_CAPACITY, message, "Retry when GPUs are free, or add some.")
    state = container_status(pod, name).get("state", {"waiting": {}})
    if (waiting := state.get("waiting")) is None:
        return State(Phase.STARTING)
    reason, detail = waiting.get("reason", "Pending"), waiting.get("message", "")
    if reason in ("CreateContainerConfigError", "CreateContainerError"):
        return _failed(Code.CLUSTER_NOT_READY, f"The pod cannot start: {detail}.", "Fix that, then retry.")
    # A back-off often names no cause, and a rate limit may say "denied". So waiting is the default.
    refused = (
        reason in _PULL_ERRORS and _PERMANENT_PULL_ERROR.search(detail) and not _TRANSIENT_PULL_ERROR.search(detail)
    )
    late = _age(placed.get("lastTransitionTime"), now) > settings.pull_timeout_s
    if refused or late or reason in ("InvalidImageName", "ErrImageNeverPull"):
        image = pod["spec"]["containers"][0]["image"]
        return _failed(Code.IMAGE_UNAVAILABLE, f"Could not pull {image} ({reason}). {detail}".strip(), _FIX_IMAGE)
    return State(Phase.STARTING)


def _judge_podless(service: Object, leaving: list[Object], now: datetime, settings: Settings) -> State:
    """`leaving` are its pods that have been evicted or deleted."""
    status = service.get("status", {})
    model = status.get("modelStatus", {})
    failure = model.get("lastFailureInfo", {})
    said = " ".join(filter(None, [failure.get("message"), *(c.get("message") for c in status.get("conditions", []))]))
    # Knative resolves an image before it makes a pod, and removes the pods of a revision that failed.
    if "Unable to fetch image" in said and _TRANSIENT_PULL_ERROR.search(said):
        return _failed(Code.CLUSTER_NOT_READY, said, "Retry when the registry is back.")  # Knative will not try again.
    if "Unable to fetch image" in said:
        return _failed(Code.IMAGE_UNAVAILABLE, said, _FIX_IMAGE)
    age_s = (now - created_at(service)).total_seconds()
    if (error := ClusterError(403, said)).is_over_quota:
        return State(Phase.QUEUED) if age_s <= settings.schedule_timeout_s else State(Phase.FAILED, error)
    # KServe takes an evicted pod's exit for a failed load, and its replacement comes a moment later.
    if leaving and not settings.on_knative:
        last_change = max(condition_of(pod, "Ready").get("lastTransitionTime") or "" for pod in leaving)
        if _age(last_change, now) <= settings.pull_timeout_s:
            return State(Phase.STARTING)
    elif failure.get("reason") == "ModelLoadFailed":
        if "exitCode" in failure or Failure.from_log(failure.get("message", "")):
            return State(Phase.FAILED, explain_predictor_exit(failure.get("message", ""), failure.get("exitCode", 1)))
        return _failed(Code.MODEL_CRASHED, f"The predictor crashed: {said}", REPRODUCE_REMEDY)
    if age_s > settings.pull_timeout_s or model.get("transitionStatus") == "InvalidSpec":
        message = f"KServe made no pod for the service. {said}".strip()
        return _failed(Code.CLUSTER_NOT_READY, message, "Check KServe's controller, then retry.")
    return State(Phase.STARTING)


def _age(timestamp: str | None, now: datetime) -> float:
    return (now - datetime.fromisoformat(timestamp)).total_seconds() if timestamp else 0
