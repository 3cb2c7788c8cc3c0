"""Skips tasks that would have nothing to do. Each costs a process and a worker's slot, which adds up in a burst."""

import logging
from collections.abc import Sequence

from airflow.sdk.execution_time import task_runner
from airflow.sdk.execution_time.comms import SkipDownstreamTasks

log = logging.getLogger(__name__)


def skip_tasks(tasks: Sequence[str]) -> None:
    """Clearing this task with its downstream tasks undoes it.

    This sends what Airflow's own `SkipMixin.skip` does. That method would also end the calling task as a success.
    """
    try:
        task_runner.SUPERVISOR_COMMS.send(SkipDownstreamTasks(tasks=list(tasks)))
    except Exception:
        log.exception("Could not skip %s, so they will run and find nothing to do", ", ".join(tasks))
