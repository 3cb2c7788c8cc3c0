"""Finds what a route is asked about, or answers 404. Health is looked at afresh, since a sweep's may be minutes old."""

import logging
import time
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from slipway.cluster.health import look_again
from slipway.core.dags import DEPLOY_DAG, ENDPOINT_DAG, EVAL_DAG, SCALE_DAG, TEARDOWN_DAG
from slipway.core.errors import MARKED_FAILED, Code, Owner, RefusalError, SlipwayError
from slipway.core.findings import refusal
from slipway.core.text import printable, quote
from slipway.ledger import reports
from slipway.ledger.serving import endpoint_queries
from slipway.ledger.submissions import submission_queries
from slipway.ledger.tables import SubmissionRow
from slipway.provider.hooks import PlatformHook
from slipway.reports.report import Report
from slipway.serving.endpoints import EndpointDetail
from slipway.submission.intake.limits import check_deliverable
from slipway.submission.status import Status
from slipway.web.airflow_api import AirflowApi
from slipway.web.problems import unknown
from slipway.web.readers import as_seen_by
from slipway.web.threads import within

_FIRST_TASKS = {
    DEPLOY_DAG: "admit",
    TEARDOWN_DAG: "take_ownership",
    ENDPOINT_DAG: "update_endpoint",
    SCALE_DAG: "scale",
    EVAL_DAG: "evaluate",
}
log = logging.getLogger(__name__)
_TIMEOUT_S = 1
_PAUSE_S = 10
_paused_until = 0.0


def submission_row(platform: PlatformHook, submission_id: str) -> SubmissionRow:
    if not (row := submission_id.isprintable() and submission_queries.submission_row(platform.ledger, submission_id)):
        raise unknown("submission", submission_id)
    return row


def submission(platform: PlatformHook, airflow: AirflowApi, submission_id: str) -> tuple[SubmissionRow, Report]:
    """Reports reach a route only through this and `run`, which leave out what the caller may not see."""
    row, report = submission_row(platform, submission_id), reports.submission_report(platform.ledger, submission_id)
    assert report
    return row, as_seen_by(platform, report, airflow.user_name)


def run(platform: PlatformHook, airflow: AirflowApi, run_id: str, try_number: int | None = None) -> Report:
    return as_seen_by(platform, _run(platform, airflow, run_id, try_number), airflow.user_name)


def _run(platform: PlatformHook, airflow: AirflowApi, run_id: str, try_number: int | None) -> Report:
    if not run_id.isprintable():
        raise unknown("run", run_id)
    if try_number:
        if not (ended := reports.try_report(platform.ledger, run_id, try_number)):
            raise RefusalError(404, f"The run {quote(run_id)} has no try {try_number}.", "See `tries` in its report.")
        return ended
    report = reports.run_report(platform.ledger, run_id)
    if report and (report.submission_id or report.status is not Status.PENDING):
        return with_who_stopped_it(airflow, report)
    # Between its trigger and its first task, only Airflow knows of a run. And that task may never record anything.
    found = airflow_run(airflow, run_id)
    if not (found or report):
        raise unknown("run", run_id)
    report = report or Report(submission_id=None, run_id=run_id, status=Status.PENDING)
    if error := _why_it_cannot_start(found):
        stage = _FIRST_TASKS[found["dag_id"] if found else DEPLOY_DAG]
        return with_who_stopped_it(
            airflow, report.model_copy(update={"status": Status.FAILED, "failure": error.at(stage)})
        )
    return report


def with_who_stopped_it(airflow: AirflowApi, report: Report) -> Report:
    """A task cannot read Airflow's audit log, so the name is added when the report is read."""
    failure = report.failure
    if not (failure and report.run_id and failure.owner is Owner.PLATFORM and MARKED_FAILED in failure.message):
        return report
    if not (user := airflow.who_marked_failed(DEPLOY_DAG, report.run_id)):
        return report
    message = f"{failure.message} Airflow's audit log says that {printable(user)} marked it failed."
    return report.model_copy(update={"failure": failure.model_copy(update={"message": message})})


def airflow_run(airflow: AirflowApi, run_id: str) -> dict[str, Any] | None:
    """Of whichever of Slipway's DAGs has that id."""
    for dag_id in _FIRST_TASKS if run_id.isprintable() and run_id.strip("./") else ():
        if found := airflow.run(dag_id, run_id):
            return found
    return None


def endpoint(platform: PlatformHook, name: str) -> EndpointDetail:
    if not (found := name.isprintable() and endpoint_queries.endpoint_detail(platform.ledger, name)):
        raise unknown("endpoint", name)
    return found


def _why_it_cannot_start(run: dict[str, Any] | None) -> SlipwayError | None:
    if run is None:
        return SlipwayError(Code.CANCELLED, "The run was deleted before its first task ended.", "Submit it again.")
    if problem := check_deliverable(run["conf"]):
        return refusal([problem])
    if run["state"] == "failed":
        message = f"The run ended without recording a cause: its tasks could not start, or it was {MARKED_FAILED}."
        return SlipwayError(Code.INTERNAL_ERROR, message, "Read its first task's log, then submit it again.")
    return None


def refresh_health(submission_id: str | None = None) -> None:
    """Of one submission, or of all. If the cluster does not answer in time, the last sighting stands, with its time."""
    if time.monotonic() > _paused_until:
        _look(submission_id, int(time.monotonic()))


def with_fresh_health(read: Callable[[], Report]) -> Report:
    if (report := read()).status is not Status.DEPLOYED:
        return report
    refresh_health(report.submission_id)
    return read()


@lru_cache(256)
def _look(submission_id: str | None, _second: int) -> None:
    """Callers within the same second share one look."""
    global _paused_until
    hook = PlatformHook()
    try:
        within(_TIMEOUT_S, lambda: look_again(hook.cluster, hook.ledger, hook.settings, submission_id))
    except (SlipwayError, TimeoutError) as error:
        log.warning("Could not look at the services' pods: %r", error)
        _paused_until = time.monotonic() + _PAUSE_S
