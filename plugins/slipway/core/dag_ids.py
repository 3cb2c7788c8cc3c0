"""The DAGs' ids, which callers outside Airflow use too."""

DEPLOY_DAG = "deploy_submission"
TEARDOWN_DAG = "teardown_submission"
SWEEP_DAG = "sweep_submissions"
ENDPOINT_DAG = "update_endpoint"
SCALE_DAG = "scale_submission"
