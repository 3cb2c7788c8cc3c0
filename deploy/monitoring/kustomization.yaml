# For the Prometheus Operator, and for Grafana's sidecar, which loads ConfigMaps with this label.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: slipway
resources:
  - pod-monitor.yaml
  - rules.yaml
configMapGenerator:
  - name: slipway-dashboard
    files: [dashboard.json]
    options:
      disableNameSuffixHash: true
      labels:
        grafana_dashboard: "1"
