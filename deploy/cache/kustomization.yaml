apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - cache.yaml
# Put your registry here.
images:
  - name: slipway-predictor
    newName: registry.example.com/slipway-predictor
labels:
  - pairs:
      app.kubernetes.io/part-of: slipway
