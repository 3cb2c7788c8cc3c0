"""Finds what a route is asked about, or answers 404."""

from slipway.core.dag_ids import DEPLOY_DAG, TEARDOWN_DAG
from slipway.core.report import Report, Status
from slipway.ledger import reports
from slipway.ledger.tables import SubmissionRow
from slipway.provider.hooks import PlatformHook
from slipway.web.airflow_api import AirflowApi
from slipway.web.problems import not_found


def submission(platform: PlatformHook, submission_id: str) -> tuple[SubmissionRow, Report]:
    row = reports.submission_row(platform.ledger, submission_id) if submission_id.isprintable() else None
    if not (row and (report := reports.submission_report(platform.ledger, submission_id))):
        raise not_found("submission", submission_id)
    return row, report


def run(platform: PlatformHook, airflow: AirflowApi, run_id: str) -> Report:
    if not run_id.isprintable():
        raise not_found("run", run_id)
    if report := reports.run_report(platform.ledger, run_id):
        return report
    # Between its trigger and its first task, only Airflow knows of a run.
    if state := airflow.run_state(DEPLOY_DAG, run_id) or airflow.run_state(TEARDOWN_DAG, run_id):
        return Report(submission_id=None, run_id=run_id, status=Status.FAILED if state == "failed" else Status.PENDING)
    raise not_found("run", run_id)
