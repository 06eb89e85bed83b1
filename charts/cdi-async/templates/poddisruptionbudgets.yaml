{{- if dig "enabled" true (.Values.podDisruptionBudget | default dict) }}
{{- $infra := (include "cdi-async.spec" . | fromJson).infra | default dict }}
{{- range $name, $replicas := dict "cdi-operator" .Values.operator.replicas "cdi-deployment" $infra.deploymentReplicas "cdi-apiserver" $infra.apiServerReplicas "cdi-uploadproxy" $infra.uploadProxyReplicas }}
{{- if gt (int $replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "cdi-async.labels" $ | nindent 4 }}
spec:
  selector: {{ include "cdi-async.selector" $name }}
  # With these two, a drain goes on even if the replicas are later cut to one, or none is ready.
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
{{- end }}
{{- end }}
{{- end }}
