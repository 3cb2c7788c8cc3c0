"""Starts another run from a task."""

from typing import Any

from airflow.sdk.execution_time import task_runner
from airflow.sdk.execution_time.comms import TriggerDagRun

from slipway.provider.run import Run


def trigger(run: Run, dag_id: str, run_id: str, conf: dict[str, Any]) -> None:
    """Nothing happens if that run exists.

    Airflow gives it this run's user. It also gets this run's time, so that a later request still overtakes it.
    `TriggerDagRunOperator` would read the conf, which may hold a submitter's templates, as Jinja.
    """
    requested_at = run.context["dag_run"].run_after
    task_runner.SUPERVISOR_COMMS.send(TriggerDagRun(dag_id=dag_id, run_id=run_id, conf=conf, run_after=requested_at))
