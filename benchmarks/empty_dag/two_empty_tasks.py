"""The least that Airflow can do for a run, as the limit that a burst of refusals is measured against."""

from airflow.sdk import DAG, task


@task(weight_rule="absolute")
def nothing():
    pass


with DAG("two_empty_tasks", schedule=None, is_paused_upon_creation=False, max_active_runs=512):
    nothing.override(task_id="first", priority_weight=1)() >> nothing.override(task_id="second", priority_weight=2)()
