apiVersion: apps/v1
kind: Deployment
metadata:
  name: cdi-operator
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "cdi-async.labels" . | nindent 4 }}
    operator.cdi.kubevirt.io: ""
spec:
  replicas: {{ .Values.operator.replicas }}
  selector:
    matchLabels:
      name: cdi-operator
      operator.cdi.kubevirt.io: ""
  template:
    metadata:
      labels:
        name: cdi-operator
        operator.cdi.kubevirt.io: ""
        cdi.kubevirt.io: cdi-operator
        prometheus.cdi.kubevirt.io: "true"
        np.kubevirt.io/allow-access-cluster-services: "true"
      annotations:
        openshift.io/required-scc: restricted-v2
    spec:
      {{- include "cdi-async.pod" . | nindent 6 }}
      affinity: {{ include "cdi-async.operatorAffinity" . }}
      {{- with .Values.operator.topologySpreadConstraints }}
      topologySpreadConstraints:
        {{- range . }}
        {{- $selector := .labelSelector | default (include "cdi-async.selector" "cdi-operator" | fromYaml) }}
        - {{ set (deepCopy .) "labelSelector" $selector | toJson }}
        {{- end }}
      {{- end }}
      {{- if (.Values.metrics).authenticated }}
      volumes:
        # Optional, since the operator issues it.
        - {name: metrics-tls, secret: {secretName: cdi-metrics-server-cert, optional: true}}
      {{- end }}
      containers:
        - name: cdi-operator
          {{- include "cdi-async.container" . | nindent 10 }}
          command: [cdi-async, operator]
          args:
            - --namespace={{ .Release.Namespace }}
            - --health-address=:8444
            - --metrics-address=:8443
            - --log-level={{ .Values.operator.logLevel }}
            - --rollout={{ include "cdi-async.rollout" . }}
            {{- include "cdi-async.settings" . | nindent 12 }}
          {{- if (.Values.metrics).authenticated }}
            - --metrics-tls-dir=/var/run/cdi/metrics-tls
          volumeMounts:
            - {name: metrics-tls, mountPath: /var/run/cdi/metrics-tls, readOnly: true}
          {{- end }}
          ports:
            - {name: metrics, containerPort: 8443}
            - {name: health, containerPort: 8444}
          startupProbe:
            httpGet: {path: /readyz, port: health}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 300
          readinessProbe:
            httpGet: {path: /readyz, port: health}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: health}
            timeoutSeconds: 5
