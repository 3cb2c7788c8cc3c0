apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - namespace.yaml
  - service-accounts.yaml
  - rbac.yaml
  - network-policy.yaml
labels:
  - pairs:
      app.kubernetes.io/part-of: slipway
