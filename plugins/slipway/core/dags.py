"""The ids of the DAGs and of a deploy run's stages, which callers outside Airflow use too."""

from slipway.core.frozen import Frozen

DEPLOY_DAG = "deploy_submission"
TEARDOWN_DAG = "teardown_submission"
SWEEP_DAG = "sweep_submissions"
ENDPOINT_DAG = "update_endpoint"
SCALE_DAG = "scale_submission"
JUDGE_DAG = "judge_arenas"

STAGES = (
    "admit",
    "preflight",
    "inspect",
    "create_buckets",
    "quantize",
    "upload_spec",
    "deploy",
    "stress_check",
    "publish",
)
"""In order."""


class Started(Frozen):
    """The Airflow run that carries out a request."""

    dag_id: str
    run_id: str
