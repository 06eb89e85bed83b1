{{/*
`helm upgrade --reuse-values` ignores this version's values.yaml. So a value that the first release lacked may be absent,
and is read as (.Values.parent).child, with its default repeated.
*/}}

{{- define "cdi-async.image" -}}
{{- with .Values.image.digest -}}
{{ $.Values.image.repository }}@{{ . }}
{{- else -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}
{{- end }}

{{- define "cdi-async.proxyPort" -}}
{{ (.Values.uploadProxy.service).port | default 443 | int }}
{{- end }}

{{- define "cdi-async.labels" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* JSON as a container's argument. The kubelet expands $(NAME) and $$ there. */}}
{{- define "cdi-async.argument" -}}
{{ toJson . | replace "$" "$$" | toJson }}
{{- end }}

{{/* What the operator is told about the components. */}}
{{- define "cdi-async.settings" -}}
- --image={{ include "cdi-async.image" . }}
- --pull-policy={{ .Values.image.pullPolicy }}
{{- with .Values.uploadProxy.tlsSecretName }}
- --proxy-tls-secret={{ . }}
{{- end }}
{{- with .Values.uploadProxy.service }}
- --proxy-service
- {{ include "cdi-async.argument" . }}
{{- end }}
{{- if (.Values.metrics).authenticated }}
- --metrics-authenticated
{{- end }}
- --resources
- {{ include "cdi-async.argument" (dict "cdi-deployment" .Values.controller.resources "cdi-apiserver" .Values.apiServer.resources "cdi-uploadproxy" .Values.uploadProxy.resources) }}
{{- end }}

{{/* Names those settings, so that the deploy Job can tell when they, and not the last release's, are rolled out. */}}
{{- define "cdi-async.rollout" -}}
{{ include "cdi-async.settings" . | sha256sum | trunc 16 }}
{{- end }}

{{- define "cdi-async.spec" -}}
{{- $short := dict }}
{{- range $field, $component := dict "deploymentReplicas" .Values.controller "apiServerReplicas" .Values.apiServer "uploadProxyReplicas" .Values.uploadProxy }}
{{- with $component.replicas }}
{{- $short = mergeOverwrite $short (dict "infra" (dict $field .)) }}
{{- end }}
{{- end }}
{{- $spec := mergeOverwrite (deepCopy (.Values.cdi.defaults | default dict)) $short (deepCopy (.Values.cdi.spec | default dict)) }}
{{- with .Values.image.pullSecrets }}
{{- /* Added to the spec's own, which after a takeover are those of another image. */}}
{{- $config := $spec.config | default dict }}
{{- $secrets := $config.imagePullSecrets | default list }}
{{- range . }}{{ $secrets = append $secrets (dict "name" .) }}{{ end }}
{{- $_ := set $spec "config" (set $config "imagePullSecrets" (uniq $secrets)) }}
{{- end }}
{{- toJson $spec }}
{{- end }}

{{/* What the operator's pod and the Jobs' pods have in common. */}}
{{- define "cdi-async.pod" -}}
serviceAccountName: cdi-operator
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
{{- range . }}
  - name: {{ . | quote }}
{{- end }}
{{- end }}
{{- range $field, $value := pick .Values.operator "priorityClassName" "nodeSelector" "tolerations" }}
{{- with $value }}
{{ $field }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- end }}

{{/* The operator's affinity, plus a preference for replicas on different nodes and in different zones. */}}
{{- define "cdi-async.operatorAffinity" -}}
{{- $affinity := deepCopy (.Values.operator.affinity | default dict) }}
{{- $anti := $affinity.podAntiAffinity | default dict }}
{{- $terms := $anti.preferredDuringSchedulingIgnoredDuringExecution | default list }}
{{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
{{- $term := dict "topologyKey" . "labelSelector" (include "cdi-async.selector" "cdi-operator" | fromYaml) }}
{{- $terms = append $terms (dict "weight" 1 "podAffinityTerm" $term) }}
{{- end }}
{{- set $affinity "podAntiAffinity" (set $anti "preferredDuringSchedulingIgnoredDuringExecution" $terms) | toJson }}
{{- end }}

{{/* Selects the pods of the Deployment with this name. */}}
{{- define "cdi-async.selector" -}}
{matchLabels: {cdi.kubevirt.io: {{ . }}}}
{{- end }}

{{- define "cdi-async.container" -}}
image: {{ include "cdi-async.image" . | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
resources: {{ toJson .Values.operator.resources }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* A hook Job, up to its arguments. A failed one stays, so that its log can be read. */}}
{{- define "cdi-async.hook" -}}
apiVersion: batch/v1
kind: Job
metadata:
  name: cdi-async-{{ .command }}
  namespace: {{ .root.Release.Namespace | quote }}
  labels:
    {{- include "cdi-async.labels" .root | nindent 4 }}
  annotations:
    helm.sh/hook: {{ .when }}
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-failed
spec:
  backoffLimit: 0
  template:
    metadata:
      labels:
        cdi.kubevirt.io: cdi-hook
        np.kubevirt.io/allow-access-cluster-services: "true"
        sidecar.istio.io/inject: "false"
      annotations:
        openshift.io/required-scc: restricted-v2
        linkerd.io/inject: disabled
    spec:
      restartPolicy: Never
      {{- include "cdi-async.pod" .root | nindent 6 }}
      {{- with .root.Values.operator.affinity }}
      affinity: {{ toJson . }}
      {{- end }}
      containers:
        - name: {{ .command }}
          {{- include "cdi-async.container" .root | nindent 10 }}
          command: [cdi-async, {{ .command }}]
          args:
            - --namespace={{ .root.Release.Namespace }}
            - --timeout={{ int .root.Values.hooks.timeoutSeconds }}
{{- end }}
