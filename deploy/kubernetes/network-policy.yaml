# All three kinds of pod load a stranger's files. Only the gateway and Airflow may call a predictor.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: slipway-predictors
  namespace: slipway
spec:
  podSelector:
    matchLabels:
      slipway/role: predictor
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              slipway/role: gateway
        - namespaceSelector:
            matchExpressions:
              # The others are for Knative, or an Airflow outside the cluster. Add the namespace of your Prometheus.
              - key: kubernetes.io/metadata.name
                operator: In
                values: [airflow, istio-system, envoy-gateway-system, knative-serving, kourier-system]
---
# Nothing may call a quantizer or an inspector.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: slipway-quantizers
  namespace: slipway
spec:
  podSelector:
    matchExpressions:
      - {key: slipway/role, operator: In, values: [cache, inspector, quantizer]}
  policyTypes: [Ingress]
---
# They may call only DNS, S3, STS and the Hub.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: slipway-egress
  namespace: slipway
spec:
  podSelector:
    matchExpressions:
      - {key: slipway/role, operator: In, values: [cache, inspector, predictor, quantizer]}
  policyTypes: [Egress]
  egress:
    - to:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: kube-system
        # NodeLocal DNS listens on the node, outside every namespace.
        # If yours also answers at kube-dns's ClusterIP, add that address.
        - ipBlock:
            cidr: 169.254.0.0/16
      ports:
        - {protocol: UDP, port: 53}
        - {protocol: TCP, port: 53}
    # A NetworkPolicy cannot name a host, so this allows HTTPS to all public addresses.
    # Add the address of a private S3, a VPC endpoint or a Hub mirror.
    - to:
        - ipBlock:
            cidr: 0.0.0.0/0
            except: [10.0.0.0/8, 100.64.0.0/10, 169.254.0.0/16, 172.16.0.0/12, 192.168.0.0/16]
      ports:
        - {protocol: TCP, port: 443}
    # The EKS Pod Identity agent.
    - to:
        - ipBlock:
            cidr: 169.254.170.23/32
      ports:
        - {protocol: TCP, port: 80}
