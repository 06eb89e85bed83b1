{{- if (.Values.metrics).authenticated -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: cdi-async-metrics-reader
  labels:
    {{- include "cdi-async.labels" . | nindent 4 }}
rules:
  - {nonResourceURLs: [/metrics], verbs: [get]}
{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: cdi-async-metrics-reader
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "cdi-async.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: cdi-async-metrics-reader
  labels:
    {{- include "cdi-async.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: cdi-async-metrics-reader}
subjects:
  - {kind: ServiceAccount, name: cdi-async-metrics-reader, namespace: {{ .Release.Namespace | quote }}}
---
# A token for this alone. Prometheus's own could do much more in the hands of whatever it scrapes.
apiVersion: v1
kind: Secret
type: kubernetes.io/service-account-token
metadata:
  name: cdi-async-metrics-reader
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "cdi-async.labels" . | nindent 4 }}
  annotations:
    kubernetes.io/service-account.name: cdi-async-metrics-reader
{{- end }}
{{- end }}
