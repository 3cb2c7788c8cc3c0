"""The routes for suites and evaluations."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

from fastapi import APIRouter, Body, Depends, Query, Request

from slipway.accounts.rights import Rights
from slipway.core.dags import DEPLOY_DAG, EVAL_DAG, Started
from slipway.evaluation.suites.reader import read_suite
from slipway.evaluation.suites.results import CaseResult, EvalRequest, Evaluation, Suite
from slipway.ledger.accounts.teams import read_rights
from slipway.ledger.evals import evaluation_queries, evaluations, suites
from slipway.provider import evals
from slipway.reports.lists import BlankIsNone
from slipway.submission.model import Share, SubmissionId, SuiteName, TeamName
from slipway.web import lookups
from slipway.web.access import Platform, audit, may_trigger
from slipway.web.addresses import PREFIX
from slipway.web.airflow_api import Airflow
from slipway.web.parameters import IdempotencyKey
from slipway.web.threads import Slots, in_own_thread

router = APIRouter()
UPLOAD_PATH = f"{PREFIX}/api/evals"
"""Only its body may be as large as a suite."""
Number = Annotated[int, Query(ge=0, lt=2**63)]
_MAX_UPLOADS = 4
_uploads = Slots("uploads")
# A large file takes seconds and hundreds of megabytes to read, and must not take the other routes' threads.
_THREAD = ThreadPoolExecutor(1, "slipway-suites")
_TAKES_A_FILE = {"requestBody": {"content": {"application/octet-stream": {"schema": {"type": "string"}}}}}


@in_own_thread
def _reader(platform: Platform, airflow: Airflow) -> Rights:
    return read_rights(platform.ledger, airflow.user_name, platform.settings)


Reader = Annotated[Rights, Depends(_reader)]


@router.get("/evals")
@in_own_thread
def list_suites(platform: Platform, airflow: Airflow) -> list[Suite]:
    """Yours and your teams'. Admins get everyone's."""
    return suites.visible_to(platform.ledger, airflow.user_name, platform.settings)


@router.post("/evals", status_code=201, dependencies=[may_trigger(DEPLOY_DAG)], openapi_extra=_TAKES_A_FILE)
async def add_suite(
    request: Request,
    platform: Platform,
    airflow: Airflow,
    name: Annotated[SuiteName | None, BlankIsNone, Query(description="Without one, it is kept for a week.")] = None,
    filename: Annotated[str, Query(description="Its ending says whether it is YAML or CSV, and not JSON.")] = "",
    judge: Annotated[SubmissionId | None, BlankIsNone, Query(description="For llm-rubric.")] = None,
    team: Annotated[TeamName | None, BlankIsNone, Query(description="The team that owns a new suite.")] = None,
) -> Suite:
    """The body is the file. Under a name that exists, it becomes that suite's next version."""

    def add(data: bytes) -> Suite:
        added = evals.add_suite(platform, name, read_suite(data, filename, judge), airflow.user_name, team)
        audit(airflow.user_name, "add_suite", name=added.name, digest=added.digest, judge=added.judge)
        return added

    with _uploads.take(airflow.user_name, _MAX_UPLOADS):
        return await asyncio.wrap_future(_THREAD.submit(add, await request.body()))


@router.delete("/evals/{name}", dependencies=[may_trigger(DEPLOY_DAG)])
@in_own_thread
def remove_suite(name: SuiteName, platform: Platform, airflow: Airflow) -> Suite:
    """Deletes all of its versions, and the replies to them. Scores stay."""
    removed = suites.remove(platform.ledger, name, airflow.user_name, platform.settings)
    audit(airflow.user_name, "remove_suite", name=name)
    evals.delete_expired_suites(platform)
    return removed


@router.post("/submissions/{submission_id}/eval", status_code=202, dependencies=[may_trigger(EVAL_DAG)])
@in_own_thread
def evaluate(
    submission_id: str,
    suite: Annotated[SuiteName, Body()],
    platform: Platform,
    airflow: Airflow,
    against: Annotated[SubmissionId | None, Body(description="A submission's id, or an endpoint's name.")] = None,
    min_score: Annotated[Share | None, Body()] = None,
    max_drop: Annotated[Share | None, Body()] = None,
    idempotency_key: IdempotencyKey = None,
) -> Started:
    """Runs a suite on a deployed submission. The run fails if the verdict is `worse`."""
    row = lookups.submission_row(platform, submission_id)
    request = EvalRequest(submission_id=row.id, suite=suite, against=against, min_score=min_score, max_drop=max_drop)

    def check() -> None:
        with platform.ledger.reading() as db:
            evaluations.job_of_request(db, request, airflow.user_name, platform.settings)

    return airflow.start_once(EVAL_DAG, f"eval__{row.id}", idempotency_key, request.as_conf(), check)


@router.get("/submissions/{submission_id}/evals")
@in_own_thread
def of_submission(submission_id: str, platform: Platform, reader: Reader) -> tuple[Evaluation, ...]:
    """As in its report, and with the texts of the cases that flipped if they are yours."""
    row = lookups.submission_row(platform, submission_id)
    with platform.ledger.reading() as db:
        return evaluation_queries.of_submission(db, row.id, reader)


@router.get("/runs/{run_id}/evals")
@in_own_thread
def of_run(run_id: str, platform: Platform, airflow: Airflow, reader: Reader) -> tuple[Evaluation, ...]:
    """Those that the run has finished."""
    lookups.run(platform, airflow, run_id)
    with platform.ledger.reading() as db:
        return evaluation_queries.of_run(db, run_id, reader)


@router.get("/submissions/{submission_id}/evals/cases")
@in_own_thread
def cases(
    submission_id: str,
    evaluation: Number,
    platform: Platform,
    reader: Reader,
    after: Number = 0,
    limit: Annotated[int, Query(ge=1, le=2000)] = 2000,
    flipped: bool = False,
) -> list[CaseResult]:
    """Each case of the `evaluation` with that id. For the next page, pass the last `case` as `after`."""
    row = lookups.submission_row(platform, submission_id)
    page = evaluation_queries.with_cases(
        platform.ledger, row.id, evaluation, reader, after=after, limit=limit, only_flipped=flipped
    )
    return page[1]
