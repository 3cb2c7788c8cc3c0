"""A task's view of its run: the guard that times it and records its failure, and how it skips tasks or starts a run."""

import hashlib
import json
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import cached_property
from typing import Any

from airflow.providers.common.compat.sdk import Stats
from airflow.sdk import Context
from airflow.sdk.exceptions import AirflowException, AirflowFailException, AirflowTaskTimeout
from airflow.sdk.execution_time import task_runner
from airflow.sdk.execution_time.comms import SkipDownstreamTasks, TriggerDagRun

from slipway.cluster.workloads import Workloads
from slipway.core.dags import STAGES
from slipway.core.errors import Code, Failure, Owner, SlipwayError
from slipway.core.ticket import Ticket
from slipway.ledger.runs import run_log
from slipway.ledger.submissions import submission_queries
from slipway.ledger.tables import SubmissionRow
from slipway.planning.blame import blame_default_reward
from slipway.planning.plan import Plan
from slipway.provider.hooks import PlatformHook
from slipway.submission.status import Status

log = logging.getLogger(__name__)
_CLEANUP_TASKS = ("settle", "delete_service", "release_builds", "delete_objects")


def skip_tasks(tasks: Sequence[str]) -> None:
    """Clearing this task with its downstream tasks undoes it.

    This sends what Airflow's own `SkipMixin.skip` does. That method would also end the calling task as a success.
    """
    try:
        task_runner.SUPERVISOR_COMMS.send(SkipDownstreamTasks(tasks=list(tasks)))
    except Exception:
        log.exception("Could not skip %s, so they will run and find nothing to do", ", ".join(tasks))


def fingerprint(dag_run: Any) -> str:
    """Identifies a run. Clearing the run keeps this. Deleting the run and reusing its id changes it."""
    identity = json.dumps([dag_run.run_after.timestamp(), dag_run.conf or {}], sort_keys=True)
    return hashlib.sha256(identity.encode()).hexdigest()


class Run(PlatformHook):
    def __init__(self, context: Context) -> None:
        super().__init__()
        self.context = context
        self.ti = context["ti"]
        self.conf: dict[str, Any] = context["dag_run"].conf or {}

    @cached_property
    def ticket(self) -> Ticket:
        """Read once, so that a task from an earlier attempt keeps its old ticket and can write nothing."""
        dag_run = self.context["dag_run"]
        identity = self.ti.dag_id, self.ti.run_id, fingerprint(dag_run)
        return run_log.open_run(self.ledger, *identity, dag_run.run_after, dag_run.triggering_user_name)

    @property
    def workloads(self) -> Workloads:
        return self.workloads_of(self.ticket)

    def submission(self) -> SubmissionRow:
        """The submission's row. Raises `cancelled` as `check_not_cancelled` does."""
        return submission_queries.live_submission(self.ledger, self.ticket)

    def plan(self) -> Plan:
        """What preflight pinned. It can be read after the submission has failed too."""
        return submission_queries.pinned_plan(self.ledger, self.ticket)

    def check_not_cancelled(self) -> None:
        """Raises `cancelled` if another run has taken the submission over, or it has already failed or ended."""
        self.submission()

    def is_deployed(self) -> bool:
        """True when a task was cleared after the submission was deployed. The task then has nothing to do."""
        row = submission_queries.held_submission(self.ledger, self.ticket)
        if row is None or row.status is not Status.DEPLOYED:
            return False
        log.info("%s is deployed, so this task has nothing to do", row.id)
        return True

    @contextmanager
    def undo_if_taken_over(self, undo: Callable[[], object]) -> Iterator[None]:
        """Wraps the creation of a resource. A run that took over meanwhile may have missed it, so it is undone here."""
        yield
        try:
            self.check_not_cancelled()
        except SlipwayError as error:
            if error.code is Code.CANCELLED:
                undo()
            raise

    def blame(self, error: SlipwayError) -> SlipwayError:
        """Moves a fault in the platform's default reward model from the submitter to the platform."""
        row = submission_queries.held_submission(self.ledger, self.ticket) if error.field == "reward_repo" else None
        return blame_default_reward(error, row.asked) if row else error

    @property
    def is_retry(self) -> bool:
        """False on a task's first try, and on its first try after being cleared."""
        return bool(self.ti.try_number > self.ti.max_tries - (self.context["task"].retries or 0) + 1)

    @property
    def on_last_try(self) -> bool:
        return bool(self.ti.try_number > self.ti.max_tries)


class TaskFailedError(AirflowFailException):
    """Ends a task without a retry. The failure is in the ledger already."""

    def __init__(self, failure: Failure, *, cleanup_failed: bool = False) -> None:
        super().__init__(f"The teardown is unfinished. {failure}" if cleanup_failed else str(failure))
        self.failure = failure
        self.cleanup_failed = cleanup_failed


@contextmanager
def stage(context: Context, *, timed: bool = True, recorded: bool = True) -> Iterator[Run]:
    """Times a task's work, gives any error a code, retries if that can help, and records the final failure."""
    run = Run(context)
    place = (run.ti.task_id, run.ti.map_index if run.ti.map_index is not None else -1)
    try:
        if timed:
            run_log.begin_stage(run.ledger, run.ticket, *place)
        yield run
        if timed and (seconds := run_log.end_stage(run.ledger, run.ticket, *place)) is not None:
            Stats.timing(f"slipway.stage.{run.ti.task_id}", timedelta(seconds=seconds))
    except TaskFailedError:
        raise
    except (Exception, AirflowTaskTimeout) as cause:
        if not isinstance(cause, SlipwayError):
            log.exception("Unexpected error")
        error = run.blame(SlipwayError.of(cause))
        failure = error.at(run.ti.task_id)
        if error.retryable and not run.on_last_try:
            raise AirflowException(f"{failure} Airflow will try again.") from None
        if recorded:
            _record(run, failure, place)
        raise TaskFailedError(failure) from None


def _record(run: Run, failure: Failure, place: tuple[str, int]) -> None:
    try:
        run_log.end_stage(run.ledger, run.ticket, *place)
        run_log.record_failure(run.ledger, run.ticket, failure)
        if failure.owner is Owner.SUBMITTER and submission_queries.made_nothing(run.ledger, run.ticket):
            # The scheduler would take several passes to find that the later stages cannot run.
            # record_teardown still runs, to record the final status and announce it.
            later = STAGES[STAGES.index(run.ti.task_id) + 1 :] if run.ti.task_id in STAGES else ()
            skip_tasks([*later, *_CLEANUP_TASKS])
    except SlipwayError as error:
        # `settle` finds it here when the ledger is back.
        run.ti.xcom_push("failure", failure.model_dump(mode="json"))
        log.warning("Could not record the failure: %s", error.message)


def trigger(run: Run, dag_id: str, run_id: str, conf: dict[str, Any]) -> None:
    """Nothing happens if that run exists.

    Airflow gives it this run's user. It also gets this run's time, so that a later request still overtakes it.
    `TriggerDagRunOperator` would read the conf, which may hold a submitter's templates, as Jinja.
    """
    requested_at = run.context["dag_run"].run_after
    task_runner.SUPERVISOR_COMMS.send(TriggerDagRun(dag_id=dag_id, run_id=run_id, conf=conf, run_after=requested_at))
