# All that Airflow may do in the cluster. It cannot enter a pod, or read any other Secret through the API.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: slipway-airflow
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "slipway.labels" $ | nindent 4 }}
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
  {{- if has .Values.settings.SLIPWAY_DEPLOYMENT_MODE (list "Knative" "Serverless") }}
  # Only for `slipway doctor`'s dry run.
  - apiGroups: [serving.knative.dev]
    resources: [services]
    verbs: [create]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: slipway-airflow
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "slipway.labels" $ | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: slipway-airflow
subjects:
  {{- range .Values.airflow.taskAccounts }}
  - kind: ServiceAccount
    name: {{ . | quote }}
    namespace: {{ $.Values.airflow.namespace | quote }}
  {{- end }}
---
# The API server shows pods' progress, health and logs, and sets users' tokens.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: slipway-pages
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "slipway.labels" $ | nindent 4 }}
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
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "slipway.labels" $ | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: slipway-pages
subjects:
  {{- range .Values.airflow.apiServerAccounts }}
  - kind: ServiceAccount
    name: {{ . | quote }}
    namespace: {{ $.Values.airflow.namespace | quote }}
  {{- end }}
---
# Users' own Hub tokens. It is made here so that Airflow needs no right to create Secrets.
# An upgrade or a rollback leaves the tokens as they are.
apiVersion: v1
kind: Secret
metadata:
  name: slipway-hub-users
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "slipway.labels" $ | nindent 4 }}
  annotations: {{- include "slipway.outlivesUninstall" $ | nindent 4 }}
