"""The short waits that come before a deferral: for room in the ResourceQuota, and for a service's first replica."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from airflow.sdk.exceptions import TaskDeferred

from slipway.cluster.api import ClusterError, Object, Resource
from slipway.cluster.state.status import Phase, State
from slipway.core.errors import Code, SlipwayError
from slipway.ledger.serving.serving_queries import has_deployed_neighbours
from slipway.ledger.tables import SubmissionRow
from slipway.planning.sizing import size_service
from slipway.provider.run import Run
from slipway.provider.triggers import QuotaTrigger, ServiceTrigger
from slipway.settings import Settings

_MAX_POLL_S = 0.5
log = logging.getLogger(__name__)


def watch_briefly(look: Callable[[], State], settings: Settings) -> State:
    """Polls for a few seconds, since deferring costs as much. It returns at once if the pod is queued for a node."""
    deadline = time.monotonic() + settings.defer_after_s
    while (state := look()).phase is Phase.STARTING and time.monotonic() < deadline:
        time.sleep(min(settings.poll_s, _MAX_POLL_S))
    return state


def happens_soon(is_done: Callable[[], bool], settings: Settings) -> bool:
    return watch_briefly(lambda: State(Phase.DONE if is_done() else Phase.STARTING), settings).known


@contextmanager
def waiting_for_quota(run: Run, resource: Resource, manifest: Object, until: float | None) -> Iterator[None]:
    """Wraps its creation. It defers to the operator's `execute`, which must pass `until` on."""
    try:
        yield
    except ClusterError as error:
        until = until or time.time() + run.settings.schedule_timeout_s
        if not error.is_over_quota or time.time() > until:
            raise
        log.info("Waiting for quota: %s", error.message)
        trigger = QuotaTrigger(run.ticket.model_dump(), resource=resource.name, manifest=manifest, until=until)
        raise TaskDeferred(trigger=trigger, method_name="execute", kwargs={"until": until}) from None


def await_service(run: Run, row: SubmissionRow, *, resume: str) -> State:
    """Returns once it is ready, or it is known why it will not be. Until then it defers to the method `resume`."""
    assert row.plan
    name, running_s = row.service_name, size_service(row.plan, run.settings).running_s
    since = row.updated_at.timestamp() if row.shared_service else None
    state = watch_briefly(lambda: run.workloads.service_state(name, running_s, since), run.settings)
    run.workloads.record_usage()
    if not state.known:
        trigger = ServiceTrigger(run.ticket.model_dump(), name=name, running_s=running_s, since=since)
        raise TaskDeferred(trigger=trigger, method_name=resume)
    return state


def explain_failure(run: Run, row: SubmissionRow, error: SlipwayError) -> SlipwayError:
    """A crash explains more. But a service that others have passed the gate on did not crash for this submission."""
    crash = run.workloads.crash(row.service_name)
    if not has_deployed_neighbours(run.ledger, row):
        return crash or error
    if not (crash or error.code is Code.MODEL_CRASHED):
        return error
    message = f"The shared service {row.service_name} crashed ({(crash or error).code})."
    return SlipwayError(Code.CLUSTER_NOT_READY, message, "Read its pod's log, then retry.")
