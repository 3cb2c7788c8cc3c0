{{- $claim := .Values.settings.SLIPWAY_CACHE_CLAIM }}
{{- if $claim }}
# One volume stands for the same folder on every node with the label slipway/cache, so each has a cache of its own.
# Predictors then run only on those nodes. Pod Security `restricted` forbids a hostPath, and allows this.
apiVersion: v1
kind: PersistentVolume
metadata:
  name: {{ quote $claim }}
  labels: {{- include "slipway.labels" $ | nindent 4 }}
  annotations: {{- include "slipway.outlivesUninstall" $ | nindent 4 }}
spec:
  storageClassName: {{ quote $claim }}
  # Nothing enforces this size. SLIPWAY_CACHE_GB is the limit.
  capacity: {storage: 500Gi}
  accessModes: [ReadWriteOnce]
  persistentVolumeReclaimPolicy: Retain
  local: {path: {{ quote .Values.cache.path }}}
  nodeAffinity:
    required:
      nodeSelectorTerms:
        - matchExpressions:
            - {key: slipway/cache, operator: Exists}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ quote $claim }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "slipway.labels" $ | nindent 4 }}
  annotations: {{- include "slipway.outlivesUninstall" $ | nindent 4 }}
spec:
  storageClassName: {{ quote $claim }}
  volumeName: {{ quote $claim }}
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 500Gi}
---
# Removes builds that were deleted from S3, also from nodes on which no predictor runs any more.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: slipway-cache
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "slipway.labels" $ | nindent 4 }}
spec:
  selector:
    matchLabels:
      slipway/role: cache
  template:
    metadata:
      labels:
        slipway/role: cache
    spec:
      serviceAccountName: {{ quote .Values.settings.SLIPWAY_PREDICTOR_SERVICE_ACCOUNT }}
      automountServiceAccountToken: false
      enableServiceLinks: false
      imagePullSecrets: {{ include "slipway.pullSecrets" . }}
      nodeSelector:
        slipway/cache: "true"
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists}
      securityContext:
        runAsNonRoot: true
        runAsUser: 2000
        fsGroup: 2000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      volumes:
        - name: cache
          persistentVolumeClaim: {claimName: {{ quote $claim }}}
      containers:
        - name: tidier
          image: {{ quote .Values.settings.SLIPWAY_PREDICTOR_IMAGE }}
          command: [slipway-tidy-cache, /cache]
          {{- with .Values.settings.SLIPWAY_PREDICTOR_S3_SECRET }}
          envFrom:
            - secretRef: {name: {{ quote . }}}
          {{- end }}
          volumeMounts:
            - {name: cache, mountPath: /cache}
          resources:
            requests: {cpu: 10m, memory: 128Mi}
            limits: {memory: 1Gi}
          securityContext: {{- include "slipway.containerSecurity" . | nindent 12 }}
{{- end }}
