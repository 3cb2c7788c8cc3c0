"""
### Change an endpoint

An endpoint is a name with an address that stays. **promote** points it to a deployed submission, and creates it if it
is new. **canary** does that in steps, and takes it back if it does worse than the incumbent. **split** divides its
traffic by fixed weights. **rollback** points it to the one before, which is redeployed first if it must be.
**delete** removes it. **open** and **close** change only whether its callers need a key.

Whoever gains traffic must first pass the endpoint's suites, except by a rollback. **require_evals** and **drop_evals**
change which those are.

A request never undoes one that was made later.
"""

from datetime import timedelta

from airflow.sdk import DAG, Param

from slipway.core.dags import ENDPOINT_DAG
from slipway.provider.operators.endpoint import UpdateEndpointOperator
from slipway.provider.wiring import dag_defaults, longest_wait, verdict_task
from slipway.serving.endpoints import EndpointAction
from slipway.settings import Settings

settings = Settings.load()
actions = [str(action) for action in EndpointAction if action is not EndpointAction.UNDO]

with DAG(
    ENDPOINT_DAG,
    description="Promote to an endpoint, at once or by a canary; split it, roll it back or delete it",
    doc_md=__doc__,
    schedule=None,
    params={
        "endpoint": Param(None, type=["null", "string"], title="Endpoint"),
        "action": Param("promote", type=["null", "string"], title="Action", examples=actions),
        "submission_id": Param(
            None, type=["null", "string"], title="Submission id", description="To promote, or for a canary."
        ),
        "weights": Param(
            None, type=["null", "string", "object"], title="Weights", description='To split: {"a_v1": 90, "a_v2": 10}'
        ),
        "open": Param(
            None,
            type=["null", "string", "boolean"],
            title="Open",
            description="true needs no key. Left out, it stays as it is.",
        ),
        "evals": Param(None, type=["null", "string", "array"], title="Evals", description="Suites to require or drop."),
        "skip_evals": Param(
            None,
            type=["null", "string", "array"],
            title="Skip evals",
            description="Suites that this move need not pass.",
        ),
        "leaving": Param(
            None, type=["null", "string"], title="Leaving", description="The version that a rollback expects to leave."
        ),
    },
    max_active_runs=settings.max_active_runs,
    **dag_defaults(settings),
) as dag:
    update = UpdateEndpointOperator(
        task_id="update_endpoint",
        execution_timeout=2 * longest_wait(settings) + timedelta(seconds=settings.canary_deadline_s),
    )
    update >> verdict_task(dag)
