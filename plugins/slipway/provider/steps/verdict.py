"""The steps that end a run: publishing a submission that passed, and deciding what became of one that did not."""

import logging

from slipway.core.dags import DEPLOY_DAG, ENDPOINT_DAG, STAGES, TEARDOWN_DAG
from slipway.core.errors import MARKED_FAILED, Code, Failure, SlipwayError
from slipway.ledger import reports
from slipway.ledger.runs import run_log
from slipway.ledger.submissions import progress, submission_queries
from slipway.provider.notifications import announce
from slipway.provider.operators.endpoint import route_callers
from slipway.provider.run import Run, TaskFailedError, skip_tasks, trigger
from slipway.reports.report import Report
from slipway.serving.endpoints import EndpointAction, EndpointRequest
from slipway.submission.status import Status

log = logging.getLogger(__name__)
_FAILED = ("failed", "upstream_failed")


def publish(run: Run) -> None:
    """Records the submission as deployed, announces it, and promotes it if it names an endpoint."""
    # A retry announces again, under the same id, in case the first try died in between.
    if run.is_retry or not run.is_deployed():
        progress.publish(run.ledger, run.ticket, run.settings)
        announce(run, run.ticket)
    route_callers(run)
    _start_canary(run)


def _start_canary(run: Run) -> None:
    """Only at its first deployment. The run's id is fixed, so a retry starts no second one."""
    report = reports.own_report(run.ledger, run.ticket)
    asked, is_first = report.submission, sum(change.status is Status.DEPLOYED for change in report.history) == 1
    if asked and asked.endpoint and asked.rollout == "canary" and is_first and asked.endpoint not in report.endpoints:
        request = EndpointRequest(
            endpoint=asked.endpoint, action=EndpointAction.CANARY, submission_id=report.submission_id
        )
        trigger(run, ENDPOINT_DAG, f"canary__{asked.endpoint}__{report.submission_id}", request.as_conf())


def settle(run: Run) -> None:
    """Waits for every task above, and fails unless the ledger says deployed, which starts the teardown."""
    _fail_if_still_pending(run)
    report = reports.own_report(run.ledger, run.ticket)
    if report.status is not Status.DEPLOYED and report.failure:
        raise TaskFailedError(report.failure)
    skip_tasks(["record_teardown"])


def verdict(run: Run) -> dict[str, object]:
    """The run's result is the report. This task fails if the run did, so a run that has cleaned up stays red."""
    is_deploy = run.ti.dag_id == DEPLOY_DAG
    if is_deploy:  # A run that is marked failed by hand runs this and `settle` in either order.
        _fail_if_still_pending(run)
    report, failure = run_log.end_try(run.ledger, run.ticket, is_done=not is_deploy and _request_is_done(run))
    result = _for_any_reader(run, report).model_dump(mode="json")
    run.ti.xcom_push("return_value", result)
    if failure:
        has_tried = not is_deploy or _states(run).get("record_teardown") in _FAILED
        raise TaskFailedError(
            failure, cleanup_failed=has_tried and submission_queries.needs_cleanup(run.ledger, run.ticket)
        )
    if is_deploy and report.endpoints:  # The run is not green while its endpoint's callers cannot reach it.
        run.workloads.reconcile()
    log.info("%s is %s", report.submission_id or "The cancelled run", report.status)
    return result


def _for_any_reader(run: Run, report: Report) -> Report:
    """Whoever may read the run may read its result. Its failure is in the task's log in any case."""
    row = submission_queries.submission_row(run.ledger, report.submission_id or "")
    if row and row.plan and row.plan.restricted_repos:
        return report.without_text().model_copy(update={"failure": report.failure})
    return report


def _states(run: Run) -> dict[str, str]:
    """The instances of a mapped task have their index after its id."""
    states: dict[str, str] = run.ti.get_task_states(dag_id=run.ti.dag_id, run_ids=[run.ti.run_id])[run.ti.run_id]
    return states


def _request_is_done(run: Run) -> bool:
    """For a teardown, a scaling or a change of an endpoint. One that is not done is given its failure."""
    if run.ti.dag_id == TEARDOWN_DAG and (
        overtaken := submission_queries.interruption(run.ledger, run.ticket, run.settings)
    ):
        run_log.record_failure(run.ledger, run.ticket, overtaken.at("verdict"))
        return False
    states, [last] = _states(run), run.context["task"].upstream_task_ids
    # A task that refuses a request skips those after it, so this one can start before Airflow has marked it failed.
    unsuccessful = (task for task, state in states.items() if state in ("failed", "running"))
    failed = next((task for task in unsuccessful if task != run.ti.task_id), None)
    if not failed and states.get(last) == "success" and not submission_queries.needs_cleanup(run.ledger, run.ticket):
        return True
    run_log.record_failure(run.ledger, run.ticket, _without_a_cause(failed or last).at(failed or last), overwrite=False)
    return False


def _fail_if_still_pending(run: Run) -> None:
    """Records a failure for a task that could not: it was killed, marked failed, or could not reach the ledger."""
    if reports.own_report(run.ledger, run.ticket).status is not Status.PENDING:
        return
    row = submission_queries.held_submission(run.ledger, run.ticket)
    if run.ticket.submission_id and (row is None or row.status is not Status.PENDING):
        return
    states = _states(run)
    failed = next(
        (task for task in STAGES for key, state in states.items() if key.startswith(task) and state == "failed"), None
    )
    if failed and (kept := run.ti.xcom_pull(failed, key="failure", map_indexes=-1)):
        error = SlipwayError.of(Failure.model_validate(kept))
    elif failed is None or states.get("publish") == "skipped":
        message = f"The run was stopped by hand: it was {MARKED_FAILED} in Airflow."
        error = SlipwayError(Code.CANCELLED, message, "Retry it if it is wanted.")
    else:
        error = _without_a_cause(failed)
    run_log.record_failure(run.ledger, run.ticket, error.at(failed or "settle"), overwrite=False)


def _without_a_cause(task: str) -> SlipwayError:
    message = f"{task} ended without recording a cause: it was killed, or {MARKED_FAILED}."
    return SlipwayError(Code.INTERNAL_ERROR, message, "Read its log, then clear it.")
