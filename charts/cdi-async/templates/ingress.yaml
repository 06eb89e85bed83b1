{{- with .Values.uploadProxy.ingress }}
{{- if .enabled -}}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: cdi-uploadproxy
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "cdi-async.labels" $ | nindent 4 }}
  annotations:
    {{- toYaml .annotations | nindent 4 }}
spec:
  {{- with .className }}
  ingressClassName: {{ . | quote }}
  {{- end }}
  tls:
    - hosts: [{{ .host | quote }}]
      {{- with .tlsSecretName }}
      secretName: {{ . | quote }}
      {{- end }}
  rules:
    - host: {{ .host | quote }}
      http:
        paths:
          # Not the whole site: /metrics stays inside the cluster.
          {{- $paths := list }}
          {{- range $version := list "v1beta1" "v1alpha1" }}
          {{- range list "upload" "upload-async" "upload-form" "upload-form-async" }}
          {{- $paths = append $paths (printf "/%s/%s" $version .) }}
          {{- end }}
          {{- end }}
          {{- range concat $paths (list "/v1beta1/upload-resumable" "/healthz") }}
          - path: {{ . }}
            pathType: Prefix
            backend:
              service: {name: cdi-uploadproxy, port: {number: {{ include "cdi-async.proxyPort" $ }}}}
          {{- end }}
{{- end }}
{{- end }}
