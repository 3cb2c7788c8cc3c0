# For Airflow's official chart, as the release `airflow` in the namespace `airflow`. Replace registry.example.com.
airflowVersion: "3.3.2"
executor: CeleryExecutor

images:
  airflow:
    repository: registry.example.com/slipway-airflow
    tag: "0.1.0"

# The chart would let Airflow start and enter pods in its own namespace. Slipway needs only deploy/kubernetes/rbac.yaml.
allowPodLaunching: false

# Long waits are deferred to it.
triggerer:
  enabled: true

workers:
  celery:
    serviceAccount:
      annotations:
        # A role with deploy/s3/airflow.json. Up to chart 1.21, this goes under workers.serviceAccount.
        eks.amazonaws.com/role-arn: arn:aws:iam::111122223333:role/slipway-airflow

config:
  core:
    load_examples: "False"

env:
  - name: AIRFLOW_CONN_KUBERNETES_DEFAULT
    value: '{"conn_type": "kubernetes", "extra": {"in_cluster": true}}'
  - name: AIRFLOW_CONN_AWS_DEFAULT
    value: '{"conn_type": "aws"}'
  - name: SLIPWAY_QUANTIZER_IMAGE
    value: registry.example.com/slipway-quantizer:0.1.0
  - name: SLIPWAY_PREDICTOR_IMAGE
    value: registry.example.com/slipway-predictor:0.1.0
  - name: SLIPWAY_MODEL_BUCKET
    value: slipway-models
  - name: SLIPWAY_REWARD_BUCKET
    value: slipway-rewards
  - name: SLIPWAY_S3_REGION
    value: us-east-1
  - name: SLIPWAY_GPU_MEMORY_GIB
    value: "79"
  - name: SLIPWAY_GPU_COMPUTE_CAPABILITY
    value: "9.0"

secret:
  - envName: AIRFLOW_CONN_SLIPWAY_LEDGER
    secretName: slipway-ledger
    secretKey: connection
