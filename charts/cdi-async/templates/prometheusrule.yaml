{{- with .Values.prometheusRule }}
{{- if .enabled -}}
{{- $blocked := printf "%ds" (.blockedSeconds | default 1800 | int) }}
{{- $text := $.Files.Get "files/prometheus-rules.yaml" }}
{{- $rules := $text | replace "RELEASE_NAMESPACE" $.Release.Namespace | replace "BLOCKED_TIME" $blocked | fromYaml }}
{{- $runbook := .runbookUrl | default "docs/monitoring.md" }}
{{- $common := dict "operator_health_impact" "none" "kubernetes_operator_part_of" "kubevirt" "kubernetes_operator_component" "containerized-data-importer" -}}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: cdi-async
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- merge (include "cdi-async.labels" $ | fromYaml) (.labels | default dict) (dict "prometheus.cdi.kubevirt.io" "true") | toYaml | nindent 4 }}
spec:
  groups:
    - name: recordingRules.rules
      rules:
        {{- range $rules.records }}
        - {{- toYaml . | nindent 10 }}
        {{- /* Each also has the older name that CDI still serves. */}}
        - {record: {{ index (splitList ":" .record) 1 }}, expr: {{ .record | quote }}}
        {{- end }}
    - name: alerts.rules
      rules:
        {{- range $rules.alerts }}
        {{- $link := dict "runbook_url" (printf "%s#%s" $runbook (lower .alert)) }}
        - {{- merge . (dict "labels" (deepCopy $common) "annotations" $link) | toYaml | nindent 10 }}
        {{- end }}
{{- end }}
{{- end }}
