"""The tasks that hold a submission to its suites: in its deploy run, and on demand."""

import logging
import time
from collections.abc import Iterable

from airflow.sdk import BaseOperator, Context
from airflow.sdk.exceptions import TaskDeferred

from slipway.evaluation.suites.results import EvalRequest
from slipway.ledger.evals import evaluations
from slipway.ledger.evals.evaluations import EvalJob
from slipway.provider.evals import evaluate
from slipway.provider.links import ReportLink
from slipway.provider.run import Run, stage
from slipway.provider.triggers import EvaluationTrigger

log = logging.getLogger(__name__)


class EvaluateOperator(BaseOperator):
    """Runs the submission's suites and its endpoint's, and compares it with that endpoint's incumbent."""

    operator_extra_links = (ReportLink(),)

    def execute(self, context: Context, event: object = None) -> None:
        with stage(context) as run:
            row = run.submission()
            with run.ledger.reading() as db:
                jobs = evaluations.jobs_of_deployment(db, row, run.settings)
            pass_suites(run, jobs)


class EvaluateOnDemandOperator(BaseOperator):
    """Runs one suite on a deployed submission, and fails if the verdict is `worse`."""

    operator_extra_links = (ReportLink(),)

    def execute(self, context: Context, event: object = None) -> None:
        with stage(context) as run:
            run.ticket, job = evaluations.open_request(run.ledger, run.ticket, EvalRequest.read(run.conf), run.settings)
            pass_suites(run, [job])


def pass_suites(run: Run, jobs: Iterable[EvalJob]) -> None:
    """Raises `eval_worse` at the first that fails. One that takes long is deferred, to the operator's `execute`."""
    user, deadline = run.context["dag_run"].triggering_user_name, time.monotonic() + run.settings.defer_after_s
    for job in jobs:
        if not (found := evaluate(run, job, user, lambda: time.monotonic() > deadline)):
            trigger = EvaluationTrigger(run.ticket.model_dump(), job=job.model_dump(), user=user)
            raise TaskDeferred(trigger=trigger, method_name="execute")
        evaluations.record(run.ledger, run.ticket, job, found)
        log.info("On %s, %s scores %s. %s", found.suite, found.submission_id, found.summary, found.reason)
        if found.failure:
            raise found.failure
