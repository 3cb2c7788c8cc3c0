apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: slipway-predictors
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
spec:
  selector:
    matchLabels:
      slipway/role: gateway
  podMetricsEndpoints:
    - portNumber: 8080
      path: /metrics
      interval: 15s
