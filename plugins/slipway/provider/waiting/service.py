"""The wait for a service's first replica."""

from airflow.sdk.exceptions import TaskDeferred

from slipway.cluster.state.status import State
from slipway.ledger.tables import SubmissionRow
from slipway.planning.sizing import size_service
from slipway.provider.run import Run
from slipway.provider.triggers import ServiceTrigger
from slipway.provider.waiting.polling import watch_briefly


def await_service(run: Run, row: SubmissionRow, *, resume: str) -> State:
    """Returns once it is ready, or it is known why it will not be. Until then it defers to the method `resume`."""
    assert row.plan
    name, running_s = row.service_name, size_service(row.plan, run.settings).running_s
    state = watch_briefly(lambda: run.workloads.service_state(name, running_s), run.settings)
    run.workloads.record_usage()
    if not state.known:
        trigger = ServiceTrigger(run.ticket.model_dump(), name=name, running_s=running_s)
        raise TaskDeferred(trigger=trigger, method_name=resume)
    return state
