{{- with .Values.grafanaDashboard }}
{{- if .enabled -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: cdi-async-dashboard
  namespace: {{ .namespace | default $.Release.Namespace | quote }}
  labels:
    {{- merge (include "cdi-async.labels" $ | fromYaml) (.labels | default (dict "grafana_dashboard" "1")) | toYaml | nindent 4 }}
  {{- with .annotations }}
  annotations: {{ toJson . }}
  {{- end }}
data:
  cdi-async.json: |
    {{- $.Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
{{- end }}
