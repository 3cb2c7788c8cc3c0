"""Builds the report of a submission, and of a run."""

from collections import defaultdict

from sqlalchemy import ColumnElement, select
from sqlalchemy.orm import Session

from slipway.core.dags import DEPLOY_DAG
from slipway.core.ticket import Ticket
from slipway.ledger.accounts.usage_queries import gpu_seconds
from slipway.ledger.arenas.arena_queries import membership
from slipway.ledger.database import Ledger
from slipway.ledger.evals import evaluation_queries
from slipway.ledger.runs.run_queries import last_try
from slipway.ledger.runs.tickets import find, find_run
from slipway.ledger.serving import thumbs
from slipway.ledger.serving.endpoint_queries import pointing_to
from slipway.ledger.submissions.submission_queries import claimed_builds
from slipway.ledger.tables import HistoryRow, RunRow, StageRow, SubmissionRow, TryRow, now
from slipway.reports.report import Build, Change, Report, Stage, Try, accuracy_warnings, build_figures
from slipway.serving.service import ReportedReplicas, Service
from slipway.settings import Settings
from slipway.submission.status import LIVE, Status

_TRIES = 20


def submission_report(ledger: Ledger, submission_id: str) -> Report | None:
    with ledger.reading() as db:
        row = find(db, submission_id)
        return build_report(db, row) if row else None


def run_report(ledger: Ledger, run_id: str, dag_id: str | None = None) -> Report | None:
    """Once a run has ended, only a submission's latest deploy run still follows what becomes of it."""
    with ledger.reading() as db:
        if not (run := find_run(db, run_id, dag_id)):
            return None
        ended = last_try(db, run)
        if ended and run.dag_id != DEPLOY_DAG and (ended.attempt, ended.failure) == (run.attempt, run.failure):
            return ended.report.model_copy(update={"tries": _tries(db, TryRow.run == run.id)})
        return report_of_run(db, run)


def try_report(ledger: Ledger, run_id: str, number: int) -> Report | None:
    """As it was when that try ended."""
    with ledger.reading() as db:
        if not ((run := find_run(db, run_id)) and (ended := db.get(TryRow, (run.id, number)))):
            return None
        return ended.report.model_copy(update={"tries": _tries(db, TryRow.run == run.id)})


def own_report(ledger: Ledger, ticket: Ticket) -> Report:
    with ledger.reading() as db:
        return report_of_run(db, db.get_one(RunRow, ticket.run))


def build_report(db: Session, row: SubmissionRow) -> Report:
    history = db.scalars(select(HistoryRow).filter_by(submission_id=row.id).order_by(HistoryRow.id))
    builds = [
        Build(
            kind=build.kind,
            repo=build.repo,
            commit=build.commit,
            profile=build.profile,
            uri=build.uri,
            reused=claim.reused and build.manifest is not None,
            **(build_figures(build.manifest) if build.manifest else {}),
        )
        for claim, build in claimed_builds(db, row.id)
    ]
    service = row.present_service
    return Report(
        submission_id=row.id,
        run_id=db.get_one(RunRow, row.deploy_run).run_id,
        status=row.status,
        submission=row.served,
        service=_service(row) if service and service.url else None,
        builds=tuple(builds),
        stages=_stages(db, row.deploy_run, in_progress=row.status is Status.PENDING or row.closing is not None),
        stress=row.stress,
        abilities=row.stress.abilities if row.stress else None,
        evals=evaluation_queries.of_submission(db, row.id),
        health=service.health if service and row.status is Status.DEPLOYED else None,
        failure=row.failure,
        warnings=row.warnings + accuracy_warnings(builds),
        history=tuple(Change(status=change.status, at=change.at, by=change.by) for change in history),
        gpu_seconds=gpu_seconds(db, row.id),
        endpoints=tuple(endpoint.name for endpoint in pointing_to(db, row.id)),
        replicas=_replicas(row),
        thumbs=thumbs.of_submission(db, row.id),
        arena=membership(db, row.id),
        submitted_by=row.submitted_by,
        owner=row.owner,
        tries=_tries(db, (TryRow.submission_id == row.id) & (RunRow.dag_id == DEPLOY_DAG)),
    )


def report_of_run(db: Session, run: RunRow) -> Report:
    tries = _tries(db, TryRow.run == run.id)
    if not (row := find(db, run.submission_id)):
        status = Status.FAILED if run.failure else Status.TORNDOWN if run.cleaned_up else Status.PENDING
        return Report(
            submission_id=None,
            run_id=run.run_id,
            status=status,
            stages=_stages(db, run.id, in_progress=not run.failure),
            failure=run.failure,
            warnings=run.warnings,
            history=(Change(status=status, at=run.created_at, by=f"{run.dag_id}/{run.run_id}"),),
            submitted_by=run.user_name,
            tries=tries,
        )
    replaced = last_try(db, run) if run.dag_id == DEPLOY_DAG and run.id != row.deploy_run else None
    report = replaced.report if replaced else build_report(db, row)
    # A deploy run that was taken over has failed, even if another run has since deployed the submission.
    displaced = run.failure and run.dag_id == DEPLOY_DAG and report.status in LIVE
    status = Status.FAILED if displaced else report.status
    own = {"run_id": run.run_id, "status": status, "failure": run.failure or report.failure, "tries": tries}
    return report.model_copy(update=own)


def _service(row: SubmissionRow) -> Service:
    url = f"{Settings.load().gateway_address}/submissions/{row.id}"
    return Service(name=row.service_name, url=url, shared=bool(row.service.pool), wake_s=row.service.wake_s)


def _replicas(row: SubmissionRow) -> ReportedReplicas | None:
    asked, ready = row.replicas, row.service.ready_replicas if row.should_serve else None
    return ReportedReplicas(min=asked.min, max=asked.max, ready=ready) if asked else None


def _tries(db: Session, chosen: ColumnElement[bool]) -> tuple[Try, ...]:
    query = select(TryRow, RunRow.run_id).join(RunRow).where(chosen).order_by(TryRow.ended_at.desc()).limit(_TRIES)
    return tuple(
        Try(run_id=run_id, number=row.number, status=row.report.status, failure=row.failure, ended_at=row.ended_at)
        for row, run_id in reversed(db.execute(query).all())
    )


def _stages(db: Session, run: int, *, in_progress: bool) -> tuple[Stage, ...]:
    """A mapped task's instances make one stage."""
    by_name: dict[str, list[StageRow]] = defaultdict(list)
    for row in db.scalars(select(StageRow).filter_by(run=run).order_by(StageRow.started_at)):
        by_name[row.name].append(row)
    stages = []
    for name, rows in by_name.items():
        running = in_progress and any(row.ended_at is None for row in rows)
        end = now() if running else max(row.ended_at or row.started_at for row in rows)
        seconds = round((end - rows[0].started_at).total_seconds(), 2)
        stages.append(Stage(name=name, seconds=seconds, started_at=rows[0].started_at, running=running))
    return tuple(stages)
