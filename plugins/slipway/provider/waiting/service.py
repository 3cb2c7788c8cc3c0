"""The wait for a service's first replica, and whose fault it is if that fails."""

from airflow.sdk.exceptions import TaskDeferred

from slipway.cluster.state.status import State
from slipway.core.errors import Code, SlipwayError
from slipway.ledger.serving.serving_queries import has_deployed_neighbours
from slipway.ledger.tables import SubmissionRow
from slipway.planning.sizing import size_service
from slipway.provider.run import Run
from slipway.provider.triggers import ServiceTrigger
from slipway.provider.waiting.polling import watch_briefly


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
