apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - namespace.yaml
  - service-accounts.yaml
  - rbac.yaml
  - network-policy.yaml
  - gateway.yaml
# Put your registry here.
images:
  - name: slipway-gateway
    newName: registry.example.com/slipway-gateway
labels:
  - pairs:
      app.kubernetes.io/part-of: slipway
