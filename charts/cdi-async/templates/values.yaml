{{- /* Argo CD compares no hooks, and some values reach only a hook. This changes with every value, so that it syncs. */ -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: cdi-async-values
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "cdi-async.labels" . | nindent 4 }}
data:
  {{- /* A parent chart's values are not ours to show. */}}
  values.yaml: |
    {{- omit .Values "global" "enabled" | toYaml | nindent 4 }}
