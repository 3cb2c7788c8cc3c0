# For Airflow's official chart, 1.22 or later, as the release `airflow` in the namespace `airflow`.
# Replace each example.com and the role's account. docs/installing.md says how to make the Secrets.
airflowVersion: "3.3.2"
executor: CeleryExecutor

# The chart would otherwise make the user admin/admin, and run a Postgres of its own with a known password.
createUserJob:
  enabled: false
postgresql:
  enabled: false
data:
  metadataSecretName: airflow-metadata

# The chart would otherwise generate these. A new JWT secret at each upgrade fails every task that is running.
jwtSecretName: airflow-keys
apiSecretKeySecretName: airflow-keys
fernetKeySecretName: airflow-keys

images:
  airflow:
    repository: registry.example.com/slipway-airflow
    tag: "0.3.0"

# The chart would let Airflow start and enter pods in its own namespace. Slipway needs only deploy/kubernetes/rbac.yaml.
allowPodLaunching: false

workers:
  celery:
    serviceAccount:
      annotations: &s3-role
        # A role with deploy/s3/airflow.json.
        eks.amazonaws.com/role-arn: arn:aws:iam::111122223333:role/slipway-airflow

# It signs pushes, stores suites and reads kept text.
apiServer:
  serviceAccount:
    annotations: *s3-role

# Long waits are deferred to it.
triggerer:
  enabled: true
  serviceAccount:
    annotations: *s3-role

config:
  core:
    load_examples: "False"
    auth_manager: airflow.providers.fab.auth_manager.fab_auth_manager.FabAuthManager
  api:
    base_url: https://example.com/airflow
  celery:
    worker_concurrency: 16
    # Imported before the worker forks. Otherwise each task spends 15 s or more importing it again.
    extra_celery_config: '{"imports": ["slipway.web.plugin"]}'
    # The scheduler sends tasks itself, which is quicker than starting a pool of processes to do it.
    sync_parallelism: 1
  scheduler:
    # A run is a chain of short tasks, and each waits for the scheduler's next loop.
    scheduler_idle_sleep_time: 0.25
  workers:
    # Airflow often notices that a task has failed only at its next heartbeat, by default 5 s later.
    min_heartbeat_interval: 2
  dag_processor:
    # The DAGs are in the image, so they change only with a restart.
    min_file_process_interval: 3600

env:
  - name: AIRFLOW_CONN_KUBERNETES_DEFAULT
    value: '{"conn_type": "kubernetes", "extra": {"in_cluster": true}}'
  - name: AIRFLOW_CONN_AWS_DEFAULT
    value: '{"conn_type": "aws"}'
  - name: SLIPWAY_QUANTIZER_IMAGE
    value: registry.example.com/slipway-quantizer:0.3.0
  - name: SLIPWAY_PREDICTOR_IMAGE
    value: registry.example.com/slipway-predictor:0.3.0
  - name: SLIPWAY_INSPECTOR_SERVICE_ACCOUNT
    value: slipway-inspector
  - name: SLIPWAY_MODEL_BUCKET
    value: slipway-models
  - name: SLIPWAY_REWARD_BUCKET
    value: slipway-rewards
  - name: SLIPWAY_S3_REGION
    value: us-east-1
  # The Airflow users who may change any submission, such as '["ada", "on-call"]'. `slipway doctor` needs one.
  - name: SLIPWAY_ADMINS
    value: "[]"
  - name: SLIPWAY_GPU_MEMORY_GIB
    value: "79"
  - name: SLIPWAY_GPU_COMPUTE_CAPABILITY
    value: "9.0"

secret:
  - envName: AIRFLOW_CONN_SLIPWAY_LEDGER
    secretName: slipway-ledger
    secretKey: connection
