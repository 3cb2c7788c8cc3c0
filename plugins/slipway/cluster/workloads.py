"""One attempt's pods and service: looking at them, and removing them."""

import logging
import time
from dataclasses import replace
from datetime import UTC, datetime

from slipway.cluster.api import Cluster, ClusterError, Object, Resource
from slipway.cluster.changes import Seen
from slipway.cluster.labels import KSERVE_SERVICE, ROLE, SUBMISSION, attempt_of, belongs_to, is_going, label, selector
from slipway.cluster.objects.manifests import PREDICTOR_CONTAINER
from slipway.cluster.reconcile import Reconciler
from slipway.cluster.state.exits import NotReadyError, explain_late_start
from slipway.cluster.state.pods import by_service, is_scaled_to, live_pods
from slipway.cluster.state.status import Phase, State, find_crash, judge_service
from slipway.cluster.usage import record_usage
from slipway.core.errors import Code, SlipwayError
from slipway.core.text import shorten
from slipway.core.ticket import Ticket
from slipway.ledger.database import Ledger
from slipway.ledger.serving.serving_queries import Hosting, read_wanted, shared_service_of
from slipway.settings import Settings

log = logging.getLogger(__name__)

REMOVAL_TIMEOUT_S = 300
_LOG_LINES = 15
_WHOLE_LOG_LINES = 10_000


class Workloads:
    def __init__(self, cluster: Cluster, ledger: Ledger, ticket: Ticket, settings: Settings) -> None:
        if not ticket.submission_id:
            raise ValueError("A ticket without a submission would select every submission's workloads.")
        self._cluster, self._ledger, self._ticket, self._settings = cluster, ledger, ticket, settings

    def reconcile(self) -> Seen:
        """What it returns includes a shared service and its pods."""
        own, *shared = (
            Reconciler(self._cluster, self._ledger, self._settings, each).reconcile() for each in self._ids()
        )
        for seen in shared:
            own = replace(own, services=own.services | seen.services, pods=own.pods + seen.pods)
        return own

    def record_usage(self) -> None:
        for each in self._ids():
            listed_at, pods = datetime.now(UTC), self._cluster.find(Resource.POD, selector(self._settings, each))
            record_usage(self._cluster, self._ledger, self._settings, pods, listed_at, each)

    def hosting(self) -> Hosting | None:
        """Its service, if that should exist."""
        return next(iter(read_wanted(self._ledger, self._service_ticket().submission_id).services), None)

    def has_its_replicas(self) -> bool:
        """It reconciles at each look, so reports follow the replicas, and a pod is billed only until it went."""
        seen, wanted = self.reconcile(), self.hosting()
        if not (wanted and wanted.replicas):
            return True
        pods = by_service(seen.pods)[wanted.name, wanted.ticket.attempt]
        return is_scaled_to(wanted.replicas, seen.services.get(wanted.name, {}), pods)

    def predictor_log(self, name: str, lines: int) -> str:
        pods = live_pods(self._predictors(name))
        return self._cluster.log(pods[0]["metadata"]["name"], PREDICTOR_CONTAINER, lines=lines) if pods else ""

    def service_state(self, name: str, running_s: int, since: float | None = None) -> State:
        """`since` is when the wait for a shared service began, as a Unix time."""
        service = self._cluster.get(Resource.INFERENCE_SERVICE, name)
        if service is None or attempt_of(service) != self._service_ticket().attempt:
            message = f"The service {name} was deleted while it started."
            return State(Phase.FAILED, SlipwayError(Code.INTERNAL_ERROR, message, "Retry."))
        pods, began = self._predictors(name), datetime.fromtimestamp(since, UTC) if since else None
        state = judge_service(service, pods, running_s, datetime.now(UTC), self._settings, began)
        if isinstance(state.error, NotReadyError):
            return State(Phase.FAILED, explain_late_start(self.predictor_log(name, _WHOLE_LOG_LINES), running_s))
        return state

    def crash(self, name: str) -> SlipwayError | None:
        """Why a predictor ended, if one has, with its last lines."""
        for pod in live_pods(self._predictors(name)):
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
        """Of this attempt and earlier ones: deletes the pods that build, and a service that is no longer asked for.

        Returns whether they are all gone.
        """
        seen, newest = self.reconcile(), self._ticket.attempt - earlier_only

        shared = shared_service_of(self._ledger, str(self._ticket.submission_id))
        ended = shared.name if shared and shared.attempt is None else ""

        def is_meant(found: Object) -> bool:
            is_its_own = belongs_to(found, self._ticket, self._settings) and attempt_of(found) <= newest
            return (is_its_own or label(found, SUBMISSION) == ended) and role in (None, label(found, ROLE))

        for pod in filter(is_meant, seen.pods):
            # A service's pods go with it. If they were deleted first, KServe would replace them.
            if not (label(pod, KSERVE_SERVICE) or is_going(pod)):
                log.info("Deleting pods/%s", pod["metadata"]["name"])
                self._cluster.delete(Resource.POD, pod)
        return not any(map(is_meant, (*seen.pods, *seen.services.values())))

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
        ticket = self._service_ticket()
        pods = self._cluster.find(Resource.POD, selector(self._settings, ticket.submission_id) | {KSERVE_SERVICE: name})
        return [pod for pod in pods if attempt_of(pod) == ticket.attempt]

    def _service_ticket(self) -> Ticket:
        """What the labels of its service say."""
        shared = shared_service_of(self._ledger, str(self._ticket.submission_id))
        return self._ticket.model_copy(update={"submission_id": shared.name, "attempt": 1}) if shared else self._ticket

    def _ids(self) -> list[str | None]:
        return list(dict.fromkeys([self._ticket.submission_id, self._service_ticket().submission_id]))
