# Apps call models only through this. Put your own ingress, with TLS, in front of its Service.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: slipway-gateway
  namespace: slipway
spec:
  replicas: 2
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
          image: slipway-gateway:0.3.0
          ports:
            - containerPort: 8080
          # SLIPWAY_LEDGER_URL, and any AWS_* keys. Its other settings are Airflow's, which it reads from the ledger.
          envFrom:
            - secretRef: {name: slipway-gateway}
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
          resources:
            requests: {cpu: 500m, memory: 256Mi}
            limits: {memory: 2Gi}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
metadata:
  name: slipway-gateway
  namespace: slipway
  labels:
    slipway/role: gateway
spec:
  selector:
    slipway/role: gateway
  ports:
    - {name: http, port: 80, targetPort: 8080}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: slipway-gateway
  namespace: slipway
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      slipway/role: gateway
---
# For endpoints to keep text, give it a role with deploy/s3/gateway.json.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: slipway-gateway
  namespace: slipway
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: slipway-gateway
  namespace: slipway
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
  namespace: slipway
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: slipway-gateway
subjects:
  - kind: ServiceAccount
    name: slipway-gateway
