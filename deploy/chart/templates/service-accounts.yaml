{{- /* They carry the pods' S3 identities. None has a right in Kubernetes. */}}
{{- $made := list "default" }}
{{- range $role := list "inspector" "quantizer" "predictor" }}
{{- $name := get $.Values.settings (printf "SLIPWAY_%s_SERVICE_ACCOUNT" (upper $role)) }}
{{- if not (has $name $made) }}
{{- $made = append $made $name }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name | quote }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "slipway.labels" $ | nindent 4 }}
  annotations:
    {{- include "slipway.outlivesUninstall" $ | nindent 4 }}
    {{- with get $.Values.accountAnnotations $role }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
automountServiceAccountToken: false
{{- end }}
{{- end }}
