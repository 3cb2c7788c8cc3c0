"""
### Promote, roll back or delete an endpoint

An endpoint is a name with an address that stays. **promote** points it to a deployed submission, and creates it if it
is new. **rollback** points it to the one before, which is redeployed first if it must be. **delete** removes it.

A request never undoes one that was made later.
"""

from airflow.sdk import DAG, Param

from slipway.core.dags import ENDPOINT_DAG
from slipway.provider.operators.endpoint import UpdateEndpointOperator
from slipway.provider.wiring import dag_defaults, longest_wait, verdict_task
from slipway.serving.endpoints import EndpointAction
from slipway.settings import Settings

settings = Settings.load()

with DAG(
    ENDPOINT_DAG,
    description="Point an endpoint to a submission, roll it back, or delete it",
    doc_md=__doc__,
    schedule=None,
    params={
        "endpoint": Param(None, type=["null", "string"], title="Endpoint"),
        "action": Param("promote", type=["null", "string"], title="Action", examples=list(map(str, EndpointAction))),
        "submission_id": Param(None, type=["null", "string"], title="Submission id", description="Only to promote."),
    },
    max_active_runs=settings.max_active_runs,
    **dag_defaults(settings),
) as dag:
    update = UpdateEndpointOperator(task_id="update_endpoint", execution_timeout=2 * longest_wait(settings))
    update >> verdict_task(dag)
