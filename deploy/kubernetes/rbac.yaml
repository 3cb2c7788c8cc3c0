# All that Airflow may do in the cluster. It cannot enter a pod, or read any other Secret through the API.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: slipway-airflow
  namespace: slipway
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, get, list, delete]
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
  # They say when a pod was stopped. Version 10 of the Kubernetes provider also reads a starting pod's.
  - apiGroups: [""]
    resources: [events]
    verbs: [list, watch]
  - apiGroups: [serving.kserve.io]
    resources: [inferenceservices]
    verbs: [create, get, list, patch, delete] # patch sets the replicas.
  # Endpoints.
  - apiGroups: [""]
    resources: [services]
    verbs: [create, get, patch, delete]
  # They keep a drain from evicting the last pod behind an endpoint.
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [create, list, delete]
  # Users' own Hub tokens.
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [slipway-hub-users]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: slipway-airflow
  namespace: slipway
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: slipway-airflow
# As Airflow's Helm chart names them for a release `airflow` in the namespace `airflow`.
# With LocalExecutor tasks run in the scheduler: add airflow-scheduler.
subjects:
  - kind: ServiceAccount
    name: airflow-worker
    namespace: airflow
  - kind: ServiceAccount
    name: airflow-triggerer
    namespace: airflow
---
# The API server shows pods' progress, health and logs, and sets users' tokens.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: slipway-pages
  namespace: slipway
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [slipway-hub-users]
    verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: slipway-pages
  namespace: slipway
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: slipway-pages
subjects:
  - kind: ServiceAccount
    name: airflow-api-server
    namespace: airflow
---
# Users' own Hub tokens. It is made here so that Airflow needs no right to create Secrets.
# Applying this again leaves the tokens as they are.
apiVersion: v1
kind: Secret
metadata:
  name: slipway-hub-users
  namespace: slipway
