# Apps call models only through this.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: slipway-gateway
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "slipway.labels" $ | nindent 4 }}
spec:
  replicas: {{ .Values.gateway.replicas }}
  # A new pod is ready only once it has read the ledger, so an old one must not go before that.
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels:
      slipway/role: gateway
  template:
    metadata:
      labels:
        slipway/role: gateway
    spec:
      serviceAccountName: slipway-gateway
      enableServiceLinks: false
      imagePullSecrets: {{ include "slipway.pullSecrets" . }}
      nodeSelector: {{ toJson .Values.gateway.nodeSelector }}
      tolerations: {{ toJson .Values.gateway.tolerations }}
      terminationGracePeriodSeconds: 120
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              slipway/role: gateway
      securityContext:
        runAsNonRoot: true
        runAsUser: 2000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: gateway
          image: {{ .Values.images.gateway | quote }}
          ports:
            - containerPort: 8080
          # Its other settings are Airflow's, which it reads from the ledger.
          env:
            - name: SLIPWAY_LEDGER_URL
              valueFrom:
                secretKeyRef: {name: slipway-gateway-ledger, key: connection}
          envFrom:
            - secretRef: {name: slipway-gateway-s3, optional: true}
          readinessProbe:
            httpGet: {path: /health, port: 8080}
            periodSeconds: 2
            timeoutSeconds: 5
          # Not /health, which fails until the ledger has been read. A restart would not help with that.
          livenessProbe:
            httpGet: {path: /metrics, port: 8080}
            initialDelaySeconds: 30
            periodSeconds: 10
            timeoutSeconds: 5
          resources: {{ toJson .Values.gateway.resources }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext: {{- include "slipway.containerSecurity" . | nindent 12 }}
---
apiVersion: v1
kind: Service
metadata:
  name: slipway-gateway
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "slipway.labels" . | nindent 4 }}
    slipway/role: gateway
  annotations: {{ toJson .Values.gateway.service.annotations }}
spec:
  type: {{ .Values.gateway.service.type }}
  selector:
    slipway/role: gateway
  ports:
    - {name: http, port: 80, targetPort: 8080}
{{- with .Values.gateway.ingress }}
{{- if .host }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: slipway-gateway
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "slipway.labels" $ | nindent 4 }}
  annotations: {{ toJson .annotations }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  tls:
    - hosts: [{{ quote .host }}]
      {{- with .tlsSecret }}
      secretName: {{ quote . }}
      {{- end }}
  rules:
    - host: {{ quote .host }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service: {name: slipway-gateway, port: {name: http}}
{{- end }}
{{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: slipway-gateway
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "slipway.labels" $ | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      slipway/role: gateway
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: slipway-gateway
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "slipway.labels" $ | nindent 4 }}
  annotations: {{ toJson .Values.accountAnnotations.gateway }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: slipway-gateway
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "slipway.labels" $ | nindent 4 }}
rules:
  # To find the replicas, and its own other pods.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  # To put services to sleep and wake them, by an annotation.
  - apiGroups: [serving.kserve.io]
    resources: [inferenceservices]
    verbs: [list, watch, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: slipway-gateway
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "slipway.labels" $ | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: slipway-gateway
subjects:
  - kind: ServiceAccount
    name: slipway-gateway
    namespace: {{ .Release.Namespace | quote }}
