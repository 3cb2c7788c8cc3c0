"""The steps that end a deploy run."""

import logging

from slipway.core.errors import MARKED_FAILED, Code, Failure, SlipwayError
from slipway.core.report import Report, Status
from slipway.ledger import cleanup, progress, reports, runs
from slipway.provider.events import announce
from slipway.provider.routing import apply_endpoints_of
from slipway.provider.run import Run, TaskFailedError
from slipway.provider.skipping import skip_tasks

log = logging.getLogger(__name__)

PATH = (
    "admit",
    "preflight",
    "inspect",
    "create_buckets",
    "quantize",
    "upload_spec",
    "deploy",
    "stress_check",
    "publish",
)


def publish(run: Run) -> None:
    """Records the submission as deployed, announces it, and promotes it if it names an endpoint."""
    # A retry announces again, under the same id, in case the first try died in between.
    if run.is_retry or not run.is_deployed():
        progress.publish(run.ledger, run.ticket, run.settings)
        announce(run, run.ticket)
    apply_endpoints_of(run, str(run.ticket.submission_id))


def settle(run: Run) -> None:
    """Waits for every task above, and fails unless the ledger says deployed, which starts the teardown."""
    report = _final_report(run)
    if report.status is not Status.DEPLOYED and report.failure:
        raise TaskFailedError(report.failure)
    skip_tasks(["record_teardown"])


def verdict(run: Run) -> dict[str, object]:
    """The run's result is the report. If the submission failed this task fails too, so the run stays red."""
    # A run that is marked failed by hand runs this and `settle` in either order.
    report = _final_report(run)
    result = report.model_dump(mode="json")
    if report.failure is None:
        if report.endpoints:  # The run is not green while its endpoint's callers cannot reach it.
            run.ti.xcom_push("return_value", result)
            apply_endpoints_of(run, str(report.submission_id))
        log.info("%s is %s", report.submission_id, report.status)
        return result
    run.ti.xcom_push("return_value", result)
    raise TaskFailedError(
        report.failure, cleanup_failed=cleanup.needs_cleanup(run.ledger, run.ticket) and _branch_failed(run)
    )


def _final_report(run: Run) -> Report:
    report, _ = reports.own_report(run.ledger, run.ticket)
    if report.status is Status.PENDING:
        _record_silent_failure(run)
        report, _ = reports.own_report(run.ledger, run.ticket)
    return report


def _states(run: Run) -> dict[str, str]:
    states: dict[str, str] = run.ti.get_task_states(dag_id=run.ti.dag_id, run_ids=[run.ti.run_id])[run.ti.run_id]
    return states


def _branch_failed(run: Run) -> bool:
    return _states(run).get("record_teardown") in ("failed", "upstream_failed")


def _record_silent_failure(run: Run) -> None:
    """Records a failure for a task that could not: it was killed, marked failed, or could not reach the ledger."""
    row = progress.owned_submission(run.ledger, run.ticket)
    if run.ticket.submission_id and (row is None or row.status is not Status.PENDING):
        return
    states = _states(run)
    # The instances of a mapped task have their index after its id.
    failed = next(
        (task for task in PATH for key, state in states.items() if key.startswith(task) and state == "failed"), None
    )
    if failed and (kept := run.ti.xcom_pull(failed, key="failure", map_indexes=-1)):
        error = SlipwayError.of(Failure.model_validate(kept))
    elif failed is None or states.get("publish") == "skipped":
        error = SlipwayError(
            Code.CANCELLED,
            f"The run was stopped by hand: it was {MARKED_FAILED} in Airflow.",
            "Retry it if it is wanted.",
        )
    else:
        message = f"{failed} ended without recording a cause: it was killed, or {MARKED_FAILED}."
        error = SlipwayError(Code.INTERNAL_ERROR, message, "Read its log, then retry.")
    runs.record_failure(run.ledger, run.ticket, error.at(failed or "settle"), overwrite=False)
