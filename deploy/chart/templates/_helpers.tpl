{{- define "slipway.labels" -}}
app.kubernetes.io/part-of: slipway
{{- end }}

{{/* For what running models depend on, and for users' data. It goes with the namespace. */}}
{{- define "slipway.outlivesUninstall" -}}
helm.sh/resource-policy: keep
{{- end }}

{{- define "slipway.pullSecrets" -}}
{{- $references := list }}
{{- range fromJsonArray .Values.settings.SLIPWAY_IMAGE_PULL_SECRETS }}
{{- $references = append $references (dict "name" .) }}
{{- end }}
{{- toJson $references }}
{{- end }}

{{- define "slipway.containerSecurity" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
{{- end }}
