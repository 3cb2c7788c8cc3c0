"""One attempt's pods and service: looking at them, and removing them."""

import logging
import time
from collections.abc import Callable
from datetime import UTC, datetime

from slipway.cluster.api import Cluster, ClusterError, Object, Resource
from slipway.cluster.labels import KSERVE_SERVICE, ROLE, attempt_of, label, selector
from slipway.cluster.lifetimes import lifetimes
from slipway.cluster.manifests import PREDICTOR_CONTAINER
from slipway.cluster.programs import NotReadyError, explain_late_start
from slipway.cluster.status import Phase, State, find_crash, is_ready, judge_service
from slipway.core.errors import Code, SlipwayError
from slipway.core.text import shorten
from slipway.core.ticket import Ticket
from slipway.core.usage import PodLifetime
from slipway.settings import Settings

log = logging.getLogger(__name__)

REMOVAL_TIMEOUT_S = 300
_LOG_LINES = 15
_WHOLE_LOG_LINES = 10_000

Meter = Callable[[list[PodLifetime], datetime], None]
"""Is told of all of a submission's pods that hold GPUs, and when they were listed."""


class Workloads:
    def __init__(self, cluster: Cluster, ticket: Ticket, settings: Settings, meter: Meter) -> None:
        if not ticket.submission_id:
            raise ValueError("A ticket without a submission would select every submission's workloads.")
        self._cluster, self._ticket, self._settings = cluster, ticket, settings
        self._selector, self._meter = selector(settings, ticket.submission_id), meter

    def record_usage(self) -> list[Object]:
        """Lists the submission's pods, and tells the meter of them."""
        listed_at, pods = datetime.now(UTC), self._cluster.find(Resource.POD, self._selector)
        self._meter(lifetimes(pods, self._settings), listed_at)
        return pods

    def ready_replicas(self, name: str) -> int:
        return sum(map(is_ready, self._predictors(name)))

    def predictor_log(self, name: str, lines: int) -> str:
        pods = self._predictors(name)
        return self._cluster.log(pods[0]["metadata"]["name"], PREDICTOR_CONTAINER, lines=lines) if pods else ""

    def service_state(self, name: str, running_s: int) -> State:
        service = self._cluster.get(Resource.SERVICE, name)
        if service is None or attempt_of(service) != self._ticket.attempt:
            message = f"The service {name} was deleted while it started."
            return State(Phase.FAILED, SlipwayError(Code.INTERNAL_ERROR, message, "Retry."))
        pods = self._predictors(name)
        state = judge_service(service, pods, running_s, datetime.now(UTC), self._settings)
        if isinstance(state.error, NotReadyError):
            whole_log = self._cluster.log(pods[0]["metadata"]["name"], PREDICTOR_CONTAINER, lines=_WHOLE_LOG_LINES)
            return State(Phase.FAILED, explain_late_start(whole_log, running_s))
        return state

    def crash(self, name: str) -> SlipwayError | None:
        """Why a predictor ended, if one has, with its last lines."""
        for pod in self._predictors(name):
            if error := find_crash(pod):
                pod_name = pod["metadata"]["name"]
                tail = self._cluster.log(pod_name, PREDICTOR_CONTAINER, lines=_LOG_LINES, previous=True)
                tail = tail or self._cluster.log(pod_name, PREDICTOR_CONTAINER, lines=_LOG_LINES)
                if error.code is not Code.MODEL_CRASHED or not tail:
                    return error
                lines = "\n".join(shorten(line, 200) for line in tail.splitlines() if not line.startswith("slipway-"))
                return SlipwayError(
                    error.code, f"{error.message}\nThe pod's last lines:\n{lines}\n", error.remedy, field=error.field
                )
        return None

    def remove(self, *, earlier_only: bool = False, role: str | None = None) -> bool:
        """Deletes the pods and service of this attempt and earlier ones. Returns whether they are all gone."""
        newest = self._ticket.attempt - earlier_only
        left = False
        listed = {
            Resource.SERVICE: self._cluster.find(Resource.SERVICE, self._selector),
            Resource.POD: self.record_usage(),
        }
        for resource, objects in listed.items():
            for found in objects:
                if attempt_of(found) > newest or role not in (None, label(found, ROLE)):
                    continue
                left = True
                # A service's pods are deleted with it. If they were deleted first, KServe would replace them.
                follows = resource is Resource.POD and label(found, KSERVE_SERVICE)
                if not follows and "deletionTimestamp" not in found["metadata"]:
                    log.info("Deleting %s/%s", resource.value[1], found["metadata"]["name"])
                    self._cluster.delete(resource, found)
        return not left

    def remove_and_wait(self, *, earlier_only: bool = False, role: str | None = None) -> None:
        deadline = time.monotonic() + REMOVAL_TIMEOUT_S
        while not self.remove(earlier_only=earlier_only, role=role):
            if time.monotonic() > deadline:
                raise self.stuck()
            time.sleep(min(self._settings.poll_s, 0.5))

    def stuck(self) -> ClusterError:
        what = f"Pods or the service of {self._ticket.submission_id}"
        return ClusterError(None, f"{what} are still there {REMOVAL_TIMEOUT_S} s after they were deleted.")

    def _predictors(self, name: str) -> list[Object]:
        pods = self._cluster.find(Resource.POD, self._selector | {KSERVE_SERVICE: name})
        return [pod for pod in pods if attempt_of(pod) == self._ticket.attempt]
