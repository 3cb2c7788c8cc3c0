# For Airflow's official chart. `slipway init` adds a site's image, settings, addresses and identities to these.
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

# The chart would let Airflow start and enter pods in its own namespace. Slipway needs only its own chart's roles.
allowPodLaunching: false

# Long waits are deferred to it.
triggerer:
  enabled: true

config:
  core:
    load_examples: "False"
    auth_manager: airflow.providers.fab.auth_manager.fab_auth_manager.FabAuthManager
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

# `slipway secrets` makes these where they are needed.
extraEnvFrom: |
  - secretRef: {name: slipway-airflow-s3, optional: true}
  - secretRef: {name: slipway-hub-connection, optional: true}
  - secretRef: {name: slipway-webhook, optional: true}
