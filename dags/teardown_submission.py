"""
### Tear down or deactivate a submission

Deletes a submission's service and, unless `keep_builds` is set, the builds that no other submission claims.
It cancels a run that is still working on the submission, and is safe to repeat.
It refuses a submission that an endpoint points to, unless `force` is set.
"""

from airflow.sdk import DAG, Param, TriggerRule

from slipway.core.dags import TEARDOWN_DAG
from slipway.provider.operators.step import StepOperator
from slipway.provider.steps import teardown
from slipway.provider.wiring import dag_defaults, teardown_tasks, verdict_task
from slipway.settings import Settings

settings = Settings.load()

with DAG(
    TEARDOWN_DAG,
    description="Remove a submission's service, and its builds unless they are to be kept",
    doc_md=__doc__,
    schedule=None,
    params={
        "submission_id": Param(None, type=["null", "string"], title="Submission id"),
        "keep_builds": Param(
            False,
            type=["boolean", "string", "null"],
            title="Keep builds",
            description="Deactivate only: a redeploy then needs no quantizing.",
        ),
        "force": Param(
            False,
            type=["boolean", "string", "null"],
            title="Force",
            description="End it even if an endpoint points to it, whose callers will then fail.",
        ),
        "run_id": Param(
            None,
            type=["null", "string"],
            title="Run id",
            description="In place of a submission id: a run of deploy_submission to cancel.",
        ),
    },
    max_active_runs=settings.max_active_runs,
    **dag_defaults(settings),
) as dag:
    delete_service, record_teardown = teardown_tasks(TriggerRule.ALL_SUCCESS)
    StepOperator(step=teardown.take_ownership) >> delete_service
    record_teardown >> verdict_task(dag)
