"""Retry, resubmit, redeploy, deactivate, teardown and cancel: each starts or clears a run."""

import zlib
from typing import Any

from slipway.accounts.rights import developer_to_charge, keeps_developer, team_of
from slipway.core.dags import DEPLOY_DAG, TEARDOWN_DAG, Started
from slipway.core.errors import RefusalError
from slipway.core.findings import refusal
from slipway.ledger import reports
from slipway.ledger.accounts.teams import owner_for, read_rights, rights_of
from slipway.ledger.submissions import cleanup, lifecycle
from slipway.ledger.submissions.transitions import TRANSITIONS, Event
from slipway.ledger.tables import SubmissionRow
from slipway.provider.hooks import PlatformHook
from slipway.reports.report import Report
from slipway.submission.intake.limits import check_limits
from slipway.submission.intake.validate import validate
from slipway.submission.resubmit import resubmission_conf
from slipway.submission.status import Action, Status
from slipway.web.airflow_api import AirflowApi
from slipway.web.problems import unknown
from slipway.web.readers import require_may_read


def offered(row: SubmissionRow) -> list[Action]:
    """The actions that the submission's page offers."""
    events = {str(each.event) for each in TRANSITIONS if each.source is row.status and each.offered}
    if not (row.failure and lifecycle.may_retry(row)):
        events.discard(Event.RETRY)
    if not lifecycle.may_redeploy(row):
        events.discard(Event.REDEPLOY)
    # A resubmit makes a new submission, so it is no transition of this one.
    order = (Action.RETRY, Action.REDEPLOY, Action.RESUBMIT, Action.DEACTIVATE, Action.TEARDOWN)
    return [action for action in order if action in events or action is Action.RESUBMIT]


def retry(airflow: AirflowApi, row: SubmissionRow, report: Report) -> Started:
    run_id = str(report.run_id)
    state = airflow.run_state(DEPLOY_DAG, run_id)
    if row.status is Status.DEPLOYED or row.withdrawn:
        why = "deployed" if row.status is Status.DEPLOYED else "ended on purpose"
        raise RefusalError(409, f"{row.id} was {why}, so there is nothing to retry.", "Redeploy or resubmit it.")
    if state is None:
        raise RefusalError(409, f"The run of {row.id} was deleted.", "Redeploy it.")
    if state in ("queued", "running"):
        raise RefusalError(409, f"The run of {row.id} is still running, or tearing down.", "Retry when it has ended.")
    # Clearing the failed task would rerun admit, and so everything. Finished builds are reused.
    airflow.clear(DEPLOY_DAG, run_id, "admit")
    return Started(dag_id=DEPLOY_DAG, run_id=run_id)


def resubmission(
    airflow: AirflowApi, platform: PlatformHook, row: SubmissionRow, changes: dict[str, Any]
) -> dict[str, Any]:
    """It belongs to the original's team only if the user is in that team."""
    user, settings = airflow.user_name, platform.settings
    require_may_read(platform, row, user)
    team = team_of(row.owner) if row.owner in read_rights(platform.ledger, user, settings).owners else None
    keep_developer = keeps_developer(user, row.submitted_by, settings)
    return resubmission_conf(
        row.asked.model_copy(update={"team": team}), changes, settings, keep_developer=keep_developer
    )


def submit(airflow: AirflowApi, platform: PlatformHook, name: str, key: str | None, conf: dict[str, Any]) -> Started:
    submission, user, settings = validate(conf, platform.settings).accepted(), airflow.user_name, platform.settings
    with platform.ledger.reading() as db:
        owner = owner_for(db, rights_of(db, user, settings), submission.team)
    developer_to_charge(user, owner, submission.developer_uid, settings)
    return airflow.start_once(DEPLOY_DAG, name, key, conf)


def resubmit(
    airflow: AirflowApi, platform: PlatformHook, row: SubmissionRow, key: str | None, changes: dict[str, Any]
) -> Started:
    if problem := check_limits(changes):
        raise refusal([problem])
    return submit(airflow, platform, f"resubmit__{row.id}", key, resubmission(airflow, platform, row, changes))


def redeploy(airflow: AirflowApi, row: SubmissionRow, key: str | None) -> Started:
    def check() -> None:
        if not lifecycle.may_redeploy(row):
            raise RefusalError(409, f"{row.id} is {row.status} already.", "Deactivate it first, or resubmit it.")

    return airflow.start_once(DEPLOY_DAG, f"redeploy__{row.id}", key, row.content.model_dump(mode="json"), check)


def end(
    airflow: AirflowApi, platform: PlatformHook, row: SubmissionRow, action: Action, key: str | None, *, force: bool
) -> Started:
    def check() -> None:
        with platform.ledger.reading() as db:
            cleanup.check_request(db, row, airflow.user_name, platform.settings, force=force)

    conf = {"submission_id": row.id, "keep_builds": action is Action.DEACTIVATE} | ({"force": True} if force else {})
    return airflow.start_once(TEARDOWN_DAG, f"{action}__{row.id}", key, conf, check)


def cancel(airflow: AirflowApi, platform: PlatformHook, run_id: str, key: str | None) -> Started:
    def check() -> None:
        if not (run := run_id.isprintable() and airflow.run(DEPLOY_DAG, run_id)):
            raise unknown("run", run_id)
        if run["state"] not in ("queued", "running"):
            raise RefusalError(409, "That run has ended already.", "Tear down its submission, if it has one.")
        made = reports.run_report(platform.ledger, run_id, DEPLOY_DAG)
        owner = made.owner if made and made.submission_id else run["triggering_user_name"]
        read_rights(platform.ledger, airflow.user_name, platform.settings).require_may_manage("That run", owner)

    # A run's id may be as long as this one may be.
    name = f"cancel__{zlib.crc32(ascii(run_id).encode()):08x}"
    return airflow.start_once(TEARDOWN_DAG, name, key, {"run_id": run_id}, check)
