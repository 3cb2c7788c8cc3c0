"""
### Deploy a submission

Takes a chat model from a Hugging Face repo to a checked KServe InferenceService, or back to nothing with the reason.
Trigger it with only `model_repo`, or with a whole submission as the conf.

- **admit** and **preflight** refuse a doomed submission in seconds, before any pod.
- **inspect** has transformers load each planned build, in a pod with no GPU and no weights.
- **quantize** runs one pod for each build that does not exist yet.
- **deploy** and **stress_check** serve the model and hold it to the latency limit.
- **evaluate** holds it to its own suites and its endpoint's. Without any, it is skipped.
- **publish** records it as deployed, and promotes it if it names an `endpoint`.
- **settle** fails unless the submission is deployed, which starts the teardown.
- **verdict** returns the report. Its log ends with the failure's code, owner and remedy.

To retry, clear the failed task with its downstream tasks. Every task links to the report.
"""

from datetime import timedelta
from typing import Any

from airflow.sdk import DAG, Label, TriggerRule, chain

from slipway.core.dags import DEPLOY_DAG
from slipway.provider.form import submission_params
from slipway.provider.notifications import OUTCOMES
from slipway.provider.operators.build_pods import InspectOperator, QuantizeOperator
from slipway.provider.operators.evaluate import EvaluateOperator
from slipway.provider.operators.s3 import UploadSpecOperator
from slipway.provider.operators.service import DeployOperator
from slipway.provider.operators.step import StepOperator
from slipway.provider.operators.stress_check import StressCheckOperator
from slipway.provider.steps import intake, stored_builds, verdict
from slipway.provider.wiring import dag_defaults, longest_wait, teardown_tasks, verdict_task
from slipway.settings import Settings

settings = Settings.load()
for_each_build: dict[str, Any] = {"map_index_template": "{{ task.kind }}", "execution_timeout": longest_wait(settings)}

with DAG(
    DEPLOY_DAG,
    description="Check, quantize, serve and stress-check a chat model",
    doc_md=__doc__,
    schedule=None,
    params=submission_params(),
    max_active_runs=settings.max_active_runs,
    **dag_defaults(settings),
) as dag:
    admit = StepOperator(step=intake.admit)
    preflight = StepOperator(step=intake.preflight)
    inspect = InspectOperator.partial(task_id="inspect", **for_each_build).expand(kind=preflight.output)
    create_buckets = StepOperator(step=stored_builds.create_buckets)
    quantize = QuantizeOperator.partial(task_id="quantize", **for_each_build).expand(kind=preflight.output)
    upload_spec = UploadSpecOperator(task_id="upload_spec")
    deploy = DeployOperator(task_id="deploy", execution_timeout=longest_wait(settings))
    checking_s = 8 * settings.stress_max_s + settings.capacity_budget_s + settings.scale_timeout_s
    stress_check = StressCheckOperator(task_id="stress_check", execution_timeout=timedelta(seconds=checking_s + 300))
    evaluate = EvaluateOperator(task_id="evaluate", execution_timeout=longest_wait(settings))
    # stress_check skips evaluate if there is no suite. So publish must wait for both, and let that skip pass.
    publish = StepOperator(step=verdict.publish, trigger_rule=TriggerRule.NONE_FAILED, outlets=[OUTCOMES])
    settle = StepOperator(step=verdict.settle, timed=False, recorded=False)

    setups = [admit, preflight, inspect, create_buckets, quantize, upload_spec, deploy]
    chain(*setups, stress_check, evaluate, publish, settle)
    stress_check >> publish
    # As their teardown, settle waits for every pod, so the branch below cannot race an upload.
    # As setups, they run again when any later task is cleared.
    for setup in setups:
        setup.as_setup() >> settle.as_teardown()

    delete_service, record_teardown = teardown_tasks(TriggerRule.ONE_FAILED)
    settle >> Label("if not deployed") >> delete_service
    record_teardown >> verdict_task(dag)
