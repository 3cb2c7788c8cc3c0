"""
### Evaluate a submission

Runs one of your suites on a deployed submission, and compares it case by case with another if `against` is given.
The run fails with `eval_worse` if that is the verdict. It changes no endpoint.
"""

from airflow.sdk import DAG, Param

from slipway.core.dags import EVAL_DAG
from slipway.provider.operators.evaluate import EvaluateOnDemandOperator
from slipway.provider.wiring import dag_defaults, longest_wait, verdict_task
from slipway.settings import Settings

settings = Settings.load()
text, share = ["null", "string"], ["null", "string", "number"]

with DAG(
    EVAL_DAG,
    description="Run a suite of your own tests on a deployed submission",
    doc_md=__doc__,
    schedule=None,
    params={
        "submission_id": Param(None, type=text, title="Submission id"),
        "suite": Param(None, type=text, title="Suite"),
        "against": Param(None, type=text, title="Against", description="A submission's id, or an endpoint's name."),
        "min_score": Param(None, type=share, title="Min score", description="From 0 to 1."),
        "max_drop": Param(None, type=share, title="Max drop", description="From 0 to 1."),
    },
    max_active_runs=settings.max_active_runs,
    **dag_defaults(settings),
) as dag:
    EvaluateOnDemandOperator(task_id="evaluate", execution_timeout=longest_wait(settings)) >> verdict_task(dag)
