# `slipway init` writes what your site file decides. Give any others to helm with a second --values.

images:
  # It migrates the ledger.
  airflow: slipway-airflow:0.3.0
  gateway: slipway-gateway:0.3.0

# Slipway's settings, the same as Airflow's. The migration gets them all, and the templates read these.
settings:
  SLIPWAY_INSPECTOR_SERVICE_ACCOUNT: default
  SLIPWAY_QUANTIZER_SERVICE_ACCOUNT: slipway-quantizer
  SLIPWAY_PREDICTOR_SERVICE_ACCOUNT: slipway-predictor
  SLIPWAY_PREDICTOR_IMAGE: slipway-predictor:0.3.0
  SLIPWAY_PREDICTOR_S3_SECRET: ""
  SLIPWAY_IMAGE_PULL_SECRETS: "[]"
  SLIPWAY_DEPLOYMENT_MODE: Standard
  SLIPWAY_CACHE_CLAIM: ""

airflow:
  namespace: airflow
  # As Airflow's chart names them for a release `airflow`. With LocalExecutor, add airflow-scheduler.
  taskAccounts: [airflow-worker, airflow-triggerer]
  apiServerAccounts: [airflow-api-server]

# For IRSA: eks.amazonaws.com/role-arn.
accountAnnotations:
  inspector: {}
  quantizer: {}
  predictor: {}
  gateway: {}

gateway:
  replicas: 2
  resources:
    requests: {cpu: 500m, memory: 256Mi}
    limits: {memory: 2Gi}
  # The migration's too.
  nodeSelector: {}
  tolerations: []
  service:
    type: ClusterIP
    annotations: {}
  ingress:
    # Without a host, there is no Ingress.
    host: ""
    className: ""
    # Without it, the ingress controller's own certificate is used.
    tlsSecret: ""
    # Any controller must pass bodies of 48 MiB, for images, wait 900 s for an answer, and buffer no stream.
    annotations:
      nginx.ingress.kubernetes.io/proxy-body-size: 48m
      nginx.ingress.kubernetes.io/proxy-read-timeout: "900"
      nginx.ingress.kubernetes.io/proxy-buffering: "off"

network:
  # Namespaces that may call predictors, beside Airflow's. Never an app's: apps call the gateway.
  predictorCallers: []
  # Where pods may connect, beside DNS and public HTTPS. Each has a port, and a cidr or a namespace.
  egress: []

# With SLIPWAY_CACHE_CLAIM: the folder on each node that has the label slipway/cache=true.
cache:
  path: /mnt/slipway-cache

# It needs the Prometheus Operator 0.79 or later. Grafana's sidecar loads the dashboard.
monitoring:
  enabled: false
  # Those that your Prometheus selects by.
  labels: {}
  runbookUrl: docs/runbook.md
