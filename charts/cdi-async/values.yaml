# The one image of every component and worker. Build it from the Containerfile.
image:
  repository: localhost/cdi-async
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets in the release's namespace.
  pullSecrets: []

# The CDI resource. `spec` is laid over `defaults`, and its lists replace theirs; see `kubectl explain cdi.spec`.
cdi:
  name: cdi
  spec: {}
  defaults:
    config:
      featureGates: [HonorWaitForFirstConsumer]
    infra:
      nodeSelector:
        kubernetes.io/os: linux
    workload:
      nodeSelector:
        kubernetes.io/os: linux

# Placement here is for the operator and the hook Jobs. `cdi.spec.infra` places the other components.
operator:
  replicas: 1
  logLevel: info
  resources:
    requests: {cpu: 100m, memory: 150Mi}
  priorityClassName: ""
  nodeSelector:
    kubernetes.io/os: linux
  tolerations: []
  affinity: {}

# For these three, `replicas` is short for the count under `cdi.spec.infra`, and `resources` replaces the default
# requests of 100m and 150Mi.
controller:
  replicas: null
  resources: {}

apiServer:
  replicas: null
  resources: {}

uploadProxy:
  replicas: null
  resources: {}
  # A kubernetes.io/tls Secret of your own for the proxy to serve. It is only ever read.
  tlsSecretName: ""
  ingress:
    enabled: false
    host: ""
    className: ""
    # The certificate that the Ingress shows to clients.
    tlsSecretName: ""
    # A disk is far larger than any default limit, and must stream: a token expires while a request is buffered.
    annotations:
      nginx.ingress.kubernetes.io/backend-protocol: HTTPS
      nginx.ingress.kubernetes.io/proxy-body-size: "0"
      nginx.ingress.kubernetes.io/proxy-request-buffering: "off"
      nginx.ingress.kubernetes.io/proxy-read-timeout: "3600"
      nginx.ingress.kubernetes.io/proxy-send-timeout: "3600"

# Needs the Prometheus operator's CRDs.
serviceMonitor:
  enabled: false
  labels: {}
  interval: 30s

hooks:
  # How long the Jobs wait before they fail and say what is missing. Keep it below Helm's --timeout.
  timeoutSeconds: 240
