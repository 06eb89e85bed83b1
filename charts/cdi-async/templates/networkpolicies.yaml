{{- define "cdi-async.networkPolicy" -}}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: cdi-async-{{ .name }}
  namespace: {{ .root.Release.Namespace | quote }}
  labels:
    {{- include "cdi-async.labels" .root | nindent 4 }}
spec:
  podSelector:
    matchExpressions:
      - {key: cdi.kubevirt.io, operator: In, values: {{ toJson .pods }}}
{{- end }}

{{- with .Values.networkPolicy }}
{{- if .enabled }}
{{ include "cdi-async.networkPolicy" (dict "root" $ "name" "cluster-services" "pods" (list "cdi-operator" "cdi-deployment" "cdi-apiserver" "cdi-uploadproxy" "cdi-hook")) }}
  policyTypes: [Ingress, Egress]
  egress:
    # DNS. OpenShift's listens on 5353.
    - ports:
        {{- range list 53 5353 }}
        - {protocol: UDP, port: {{ . }}}
        - {protocol: TCP, port: {{ . }}}
        {{- end }}
    - ports:
        {{- range (.kubeApiServer).ports | default (list 443 6443) }}
        - {protocol: TCP, port: {{ int . }}}
        {{- end }}
      {{- with (.kubeApiServer).to }}
      to: {{ toJson . }}
      {{- end }}
{{ include "cdi-async.networkPolicy" (dict "root" $ "name" "servers" "pods" (list "cdi-apiserver" "cdi-uploadproxy")) }}
  policyTypes: [Ingress]
  ingress:
    # From anywhere: no selector matches the Kubernetes API server, or a client outside the cluster.
    - ports: [{protocol: TCP, port: 8443}]
{{ include "cdi-async.networkPolicy" (dict "root" $ "name" "uploads" "pods" (list "cdi-uploadproxy")) }}
  policyTypes: [Egress]
  egress:
    - ports: [{protocol: TCP, port: 8443}]
      to:
        - namespaceSelector: {}
          podSelector: {{ include "cdi-async.selector" "cdi-upload-server" }}
{{ include "cdi-async.networkPolicy" (dict "root" $ "name" "metrics" "pods" (list "cdi-operator" "cdi-deployment")) }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{protocol: TCP, port: 8443}]
      {{- with .metricsFrom }}
      from: {{ toJson . }}
      {{- end }}
{{- end }}
{{- end }}
