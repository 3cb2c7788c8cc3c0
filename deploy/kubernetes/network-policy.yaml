# A predictor loads a stranger's weights. Only Airflow and the ingress may call it, and it may call only DNS, S3 and STS.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: slipway-predictors
  namespace: slipway
spec:
  podSelector:
    matchLabels:
      slipway/role: predictor
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - namespaceSelector:
            matchExpressions:
              # Keep the ingress that you run, and add the namespace of your Prometheus.
              - key: kubernetes.io/metadata.name
                operator: In
                values: [airflow, istio-system, envoy-gateway-system, knative-serving, kourier-system]
  egress:
    - to:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: kube-system
      ports:
        - {protocol: UDP, port: 53}
        - {protocol: TCP, port: 53}
    # S3 and STS. A NetworkPolicy cannot name a host, so this allows HTTPS to all public addresses.
    # Narrow it to your region's ranges, or to your VPC endpoints.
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
