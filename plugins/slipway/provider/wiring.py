"""What the DAGs share: their defaults, the teardown's tasks, and the last task."""

from datetime import timedelta
from typing import Any

from airflow.sdk import DAG, BaseOperator, TriggerRule

from slipway.core.dags import STAGES
from slipway.provider.notifications import OUTCOMES, page_on_call
from slipway.provider.operators.s3 import DeleteObjectsOperator
from slipway.provider.operators.service import DeleteServiceOperator
from slipway.provider.operators.step import StepOperator
from slipway.provider.steps.teardown import record_teardown, release_builds
from slipway.provider.steps.verdict import verdict
from slipway.settings import Settings

# For a task that should not wait behind new work. For the tasks below, their place in that list counts instead.
URGENT: dict[str, Any] = {"priority_weight": 10}
# By task, lowest first. A run that is further along goes first, and freeing a GPU goes before everything.
# The last two tasks only record and report, so in a burst of refusals they must not hold up a good run.
_PRIORITIES = {
    task_id: weight
    for weight, task_id in enumerate(
        (
            *("record_teardown", "verdict"),
            *STAGES,
            *(
                "settle",
                "scale",
                "update_endpoint",
                "take_ownership",
                "delete_objects",
                "release_builds",
                "delete_service",
            ),
        ),
        start=8,
    )
}


def dag_defaults(settings: Settings) -> dict[str, Any]:
    return {
        "tags": {"slipway"},
        "catchup": False,
        "is_paused_upon_creation": False,
        "default_args": {
            "owner": "slipway",
            "retries": settings.retries,
            "retry_delay": timedelta(seconds=settings.retry_delay_s),
            "retry_exponential_backoff": 2,
            "weight_rule": "absolute",
            # On tasks, since a timeout on the run would skip its teardown too.
            "execution_timeout": timedelta(minutes=15),
        },
    }


def longest_wait(settings: Settings) -> timedelta:
    """For the tasks that wait for pods, which have exact deadlines of their own. This timeout is only a backstop."""
    return timedelta(seconds=2 * (settings.schedule_timeout_s + settings.pull_timeout_s), hours=6)


def teardown_tasks(trigger_rule: TriggerRule) -> tuple[BaseOperator, BaseOperator]:
    """Adds the teardown's tasks to the DAG, and returns the first and the last."""
    delete_service = DeleteServiceOperator(task_id="delete_service", trigger_rule=trigger_rule)
    release = StepOperator(step=release_builds)
    delete_objects = DeleteObjectsOperator.partial(
        task_id="delete_objects", map_index_template="{{ task.uri }}"
    ).expand(uri=release.output)
    # delete_objects is skipped when there is nothing to delete, and so are the others after a refusal.
    record = StepOperator(step=record_teardown, trigger_rule=TriggerRule.NONE_FAILED, outlets=[OUTCOMES])
    delete_service >> release >> record
    delete_objects >> record
    return delete_service, record


def verdict_task(dag: DAG) -> BaseOperator:
    """Adds the DAG's last task, whose state becomes the run's, and gives every task its priority.

    As an Airflow teardown it always runs. Call this last.
    """
    last = StepOperator(step=verdict, timed=False, recorded=False, on_failure_callback=page_on_call)
    last.as_teardown()
    # Airflow ignores other teardowns when it picks the tasks that decide a run's state, and would count `publish` too.
    for teardown in dag.teardowns:
        teardown.on_failure_fail_dagrun = True
    for task in dag.tasks:
        task.priority_weight = _PRIORITIES.get(task.task_id, task.priority_weight)
    dag.add_result(last.output)
    return last
