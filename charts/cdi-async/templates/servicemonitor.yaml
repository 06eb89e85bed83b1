{{- define "cdi-async.scrape" -}}
interval: {{ .Values.serviceMonitor.interval | quote }}
{{- if (.Values.metrics).authenticated }}
authorization:
  credentials: {name: cdi-async-metrics-reader, key: token}
{{- end }}
{{- end }}

{{- with .Values.serviceMonitor }}
{{- if .enabled -}}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: cdi-async
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- merge (include "cdi-async.labels" $ | fromYaml) .labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels:
      prometheus.cdi.kubevirt.io: "true"
  endpoints:
    # The operator and the controller.
    - port: metrics
      {{- include "cdi-async.scrape" $ | nindent 6 }}
      {{- if ($.Values.metrics).authenticated }}
      scheme: https
      tlsConfig:
        serverName: cdi-prometheus-metrics
        ca:
          configMap: {name: cdi-apiserver-signer-bundle, key: ca-bundle.crt}
      {{- end }}
      # A volume's namespace arrives as exported_namespace, as with CDI. Alerts are routed by namespace.
      metricRelabelings:
        - {action: replace, sourceLabels: [exported_namespace], regex: (.+), targetLabel: namespace}
    - port: api
      {{- include "cdi-async.scrape" $ | nindent 6 }}
      scheme: https
      tlsConfig:
        serverName: cdi-api
        ca:
          configMap: {name: cdi-apiserver-signer-bundle, key: ca-bundle.crt}
    - port: upload
      {{- include "cdi-async.scrape" $ | nindent 6 }}
      scheme: https
      tlsConfig:
        {{- if $.Values.uploadProxy.tlsSecretName }}
        # The chart knows neither the names in your certificate nor its CA.
        insecureSkipVerify: true
        {{- else }}
        serverName: cdi-uploadproxy
        ca:
          configMap: {name: cdi-uploadproxy-signer-bundle, key: ca-bundle.crt}
        {{- end }}
{{- end }}
{{- end }}
