# None has a right in Kubernetes. They carry the pods' S3 identities: for IRSA, annotate each with
# eks.amazonaws.com/role-arn; for EKS Pod Identity, associate each with its role.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: slipway-inspector
  namespace: slipway
automountServiceAccountToken: false
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: slipway-quantizer
  namespace: slipway
automountServiceAccountToken: false
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: slipway-predictor
  namespace: slipway
automountServiceAccountToken: false
