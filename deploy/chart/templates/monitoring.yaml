{{- if .Values.monitoring.enabled }}
{{- $labels := merge (include "slipway.labels" . | fromYaml) .Values.monitoring.labels | toJson }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: slipway-predictors
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{ $labels }}
spec:
  selector:
    matchLabels:
      slipway/role: predictor
  podMetricsEndpoints:
    - portNumber: 8080
      path: /metrics
      interval: 15s
      relabelings:
        # The alerts, the dashboard and the autoscaler all go by this label.
        - sourceLabels: [__meta_kubernetes_pod_label_slipway_submission]
          targetLabel: submission
        # A predictor listens only once it has loaded its model.
        - sourceLabels: [__meta_kubernetes_pod_ready]
          regex: "true"
          action: keep
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: slipway-gateway
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{ $labels }}
spec:
  selector:
    matchLabels:
      slipway/role: gateway
  podMetricsEndpoints:
    - portNumber: 8080
      path: /metrics
      interval: 15s
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: slipway
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{ $labels }}
spec: {{- .Files.Get "files/alerts.yaml" | replace "docs/runbook.md" .Values.monitoring.runbookUrl | nindent 2 }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: slipway-dashboard
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "slipway.labels" . | nindent 4 }}
    grafana_dashboard: "1"
data:
  dashboard.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
