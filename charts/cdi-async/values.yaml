# The one image of every component and worker. Build it from the Containerfile.
image:
  repository: localhost/cdi-async
  # Default: the chart's appVersion.
  tag: ""
  # sha256:... It is used in place of the tag.
  digest: ""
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
  # One without a labelSelector spreads the operator's replicas.
  topologySpreadConstraints: []

# For these three, `replicas` is short for the count under `cdi.spec.infra`. `resources` replaces the defaults whole:
# requests of 100m and 150Mi, and a memory limit of 256Mi for the API server and 768Mi for the upload proxy.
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
  service:
    # ClusterIP, NodePort or LoadBalancer.
    type: ClusterIP
    port: 443
    # Default: any free one.
    nodePort: null
    annotations: {}
    loadBalancerSourceRanges: []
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

# One for each component that has more than one replica. A drain takes those one at a time.
podDisruptionBudget:
  enabled: true

# Allows what the components and the hook Jobs need, and nothing else. Tenants need policies too: see docs/networking.md.
networkPolicy:
  enabled: false
  # Where the Kubernetes API server listens, behind its Service. `to` takes peers, as in a NetworkPolicy. Empty: anywhere.
  kubeApiServer:
    ports: [443, 6443]
    to: []
  # The peers that may reach the metrics of the operator and the controller. Empty: all.
  metricsFrom: []

metrics:
  # Serve metrics over HTTPS, and only to a bearer token that may `get` /metrics.
  authenticated: false

# This and prometheusRule need the Prometheus operator's CRDs.
serviceMonitor:
  enabled: false
  labels: {}
  interval: 30s

prometheusRule:
  enabled: false
  labels: {}
  # How long a volume may be blocked before an alert fires.
  blockedSeconds: 1800
  # The page that the alerts link to.
  runbookUrl: docs/monitoring.md

# A ConfigMap, for Grafana's sidecar to find by these labels.
grafanaDashboard:
  enabled: false
  # Default: the release's.
  namespace: ""
  labels:
    grafana_dashboard: "1"
  annotations: {}

hooks:
  # How long the Jobs wait before they fail and say what is missing. Keep it below Helm's --timeout.
  timeoutSeconds: 240
