"""
### Scale a submission

Sets the replicas of a deployed submission's service, within the GPU quotas, and waits until `min_replicas` are ready.
With `max_replicas` above that, KServe scales it between the two.
"""

from airflow.sdk import DAG, Param

from slipway.core.dags import SCALE_DAG
from slipway.provider.operators.service import ScaleOperator
from slipway.provider.wiring import dag_defaults, longest_wait, verdict_task
from slipway.settings import Settings

settings = Settings.load()
count = ["null", "integer", "string"]

with DAG(
    SCALE_DAG,
    description="Set the replicas of a deployed submission",
    doc_md=__doc__,
    schedule=None,
    params={
        "submission_id": Param(None, type=["null", "string"], title="Submission id"),
        "min_replicas": Param(None, type=count, title="Min replicas"),
        "max_replicas": Param(None, type=count, title="Max replicas", description="Left out, it is the same."),
    },
    max_active_runs=settings.max_active_runs,
    **dag_defaults(settings),
) as dag:
    ScaleOperator(task_id="scale", execution_timeout=longest_wait(settings)) >> verdict_task(dag)
