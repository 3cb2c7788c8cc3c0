# All three kinds of pod load a stranger's files. Only the gateway and Airflow may call a predictor.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: slipway-predictors
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "slipway.labels" $ | nindent 4 }}
  annotations: {{- include "slipway.outlivesUninstall" $ | nindent 4 }}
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
              - key: kubernetes.io/metadata.name
                operator: In
                values: {{ prepend .Values.network.predictorCallers .Values.airflow.namespace | uniq | toJson }}
---
# Nothing may call a quantizer or an inspector.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: slipway-quantizers
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "slipway.labels" $ | nindent 4 }}
  annotations: {{- include "slipway.outlivesUninstall" $ | nindent 4 }}
spec:
  podSelector:
    matchExpressions:
      - {key: slipway/role, operator: In, values: [cache, inspector, probe, quantizer]}
  policyTypes: [Ingress]
---
# They may call only DNS, S3, STS and the Hub.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: slipway-egress
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "slipway.labels" $ | nindent 4 }}
  annotations: {{- include "slipway.outlivesUninstall" $ | nindent 4 }}
spec:
  podSelector:
    matchExpressions:
      - {key: slipway/role, operator: In, values: [cache, inspector, predictor, probe, quantizer]}
  policyTypes: [Egress]
  egress:
    - to:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: kube-system
        # NodeLocal DNS listens on the node, outside every namespace.
        - ipBlock:
            cidr: 169.254.0.0/16
      ports:
        - {protocol: UDP, port: 53}
        - {protocol: TCP, port: 53}
    # A NetworkPolicy cannot name a host, so this allows HTTPS to all public addresses.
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
    {{- range .Values.network.egress }}
    - to:
        {{- if .cidr }}
        - ipBlock:
            cidr: {{ .cidr | quote }}
        {{- else }}
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: {{ .namespace | quote }}
        {{- end }}
      ports:
        - {protocol: TCP, port: {{ int .port }}}
        {{- if eq (int .port) 53 }}
        - {protocol: UDP, port: 53}
        {{- end }}
    {{- end }}
