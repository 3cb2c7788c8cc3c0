# One volume stands for the same folder on every node with the label slipway/cache, so each has a cache of its own.
# Predictors then run only on those nodes. Pod Security `restricted` forbids a hostPath, and allows this.
apiVersion: v1
kind: PersistentVolume
metadata:
  name: slipway-cache
spec:
  storageClassName: slipway-cache
  capacity: {storage: 500Gi}
  accessModes: [ReadWriteOnce]
  persistentVolumeReclaimPolicy: Retain
  local: {path: /mnt/slipway-cache}
  nodeAffinity:
    required:
      nodeSelectorTerms:
        - matchExpressions:
            - {key: slipway/cache, operator: Exists}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: slipway-cache
  namespace: slipway
spec:
  storageClassName: slipway-cache
  volumeName: slipway-cache
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 500Gi}
---
# Removes builds that were deleted from S3, also from nodes on which no predictor runs any more.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: slipway-cache
  namespace: slipway
spec:
  selector:
    matchLabels:
      slipway/role: cache
  template:
    metadata:
      labels:
        slipway/role: cache
    spec:
      serviceAccountName: slipway-predictor
      automountServiceAccountToken: false
      enableServiceLinks: false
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
          persistentVolumeClaim: {claimName: slipway-cache}
      containers:
        - name: tidier
          image: slipway-predictor:0.3.0
          command: [slipway-tidy-cache, /cache]
          # The predictors' own AWS_* variables, where their service account does not carry their identity.
          envFrom:
            - secretRef: {name: slipway-predictor-s3, optional: true}
          volumeMounts:
            - {name: cache, mountPath: /cache}
          resources:
            requests: {cpu: 10m, memory: 128Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
