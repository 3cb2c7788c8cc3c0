# Migrates the ledger and makes the gateway's role in it, before anything else changes.
# It runs in Airflow's namespace, so that no pod beside the models can mount the ledger's full login.
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ .Release.Namespace }}-migration
  namespace: {{ .Values.airflow.namespace | quote }}
  labels: {{- include "slipway.labels" $ | nindent 4 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-failed
spec:
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      imagePullSecrets: {{ include "slipway.pullSecrets" . }}
      nodeSelector: {{ toJson .Values.gateway.nodeSelector }}
      tolerations: {{ toJson .Values.gateway.tolerations }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 50000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: migration
          image: {{ .Values.images.airflow | quote }}
          command: [slipway, migrate]
          env:
            - name: SLIPWAY_LEDGER_URL
              valueFrom:
                secretKeyRef: {name: slipway-ledger, key: connection}
            - name: SLIPWAY_GATEWAY_PASSWORD
              valueFrom:
                secretKeyRef: {name: slipway-ledger, key: gateway-password}
            {{- range $name, $value := .Values.settings }}
            - name: {{ $name }}
              {{- /* The kubelet expands $(NAME), and reads $$ as $. */}}
              value: {{ replace "$" "$$" $value | toJson }}
            {{- end }}
          envFrom:
            - secretRef: {name: slipway-webhook, optional: true}
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 1Gi}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext: {{- include "slipway.containerSecurity" . | nindent 12 }}
