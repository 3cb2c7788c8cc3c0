"""The last step of a run that changes an endpoint or scales a submission."""

from slipway.core.errors import Code, SlipwayError
from slipway.ledger import reports, runs
from slipway.provider.run import Run, TaskFailedError


def verdict(run: Run) -> dict[str, object]:
    """The run's result is the report of the submission that it was about. This task fails if the request did."""
    states = run.ti.get_task_states(dag_id=run.ti.dag_id, run_ids=[run.ti.run_id])[run.ti.run_id]
    if unfinished := [task for task, state in states.items() if task != run.ti.task_id and state != "success"]:
        message = f"{unfinished[0]} ended without recording a cause: it was killed, or marked failed."
        error = SlipwayError(Code.INTERNAL_ERROR, message, "Read its log, then clear it.")
        runs.record_failure(run.ledger, run.ticket, error.at(unfinished[0]), overwrite=False)
    report, failure = reports.own_report(run.ledger, run.ticket)
    result = report.model_dump(mode="json")
    if not (unfinished and failure):
        return result
    run.ti.xcom_push("return_value", result)
    raise TaskFailedError(failure)
