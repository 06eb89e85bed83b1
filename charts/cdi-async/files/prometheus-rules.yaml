# templates/prometheusrule.yaml fills in the release's namespace and the blocked time, and adds the common labels and
# the links to docs/monitoring.md.
records:
  - record: cluster:kubevirt_cdi_operator_up:sum
    expr: sum(up{namespace="RELEASE_NAMESPACE", pod=~"cdi-operator-.*"} or vector(0))
  - record: cluster:kubevirt_cdi_import_pods_high_restart:count
    expr: >-
      count(kube_pod_container_status_restarts_total{pod=~"importer-.*", container="importer"} > 3)
      or on() vector(0)
  - record: cluster:kubevirt_cdi_upload_pods_high_restart:count
    expr: >-
      count(kube_pod_container_status_restarts_total{pod=~"cdi-upload-.*", container="cdi-upload-server"} > 3)
      or on() vector(0)
  - record: cluster:kubevirt_cdi_clone_pods_high_restart:count
    expr: >-
      count(kube_pod_container_status_restarts_total{pod=~".*-source-pod", container="cdi-clone-source"} > 3)
      or on() vector(0)

alerts:
  - alert: CDIOperatorDown
    expr: cluster:kubevirt_cdi_operator_up:sum == 0
    for: 10m
    labels: {severity: critical, operator_health_impact: critical}
    annotations:
      summary: The CDI operator is down, so its certificates are not renewed.

  - alert: CDINotReady
    expr: kubevirt_cdi_cr_ready == 0
    for: 10m
    labels: {severity: critical, operator_health_impact: critical}
    annotations:
      summary: CDI is not available, and no rollout is under way.

  - alert: CDIDataVolumeUnusualRestartCount
    expr: >-
      cluster:kubevirt_cdi_import_pods_high_restart:count > 0
      or cluster:kubevirt_cdi_upload_pods_high_restart:count > 0
      or cluster:kubevirt_cdi_clone_pods_high_restart:count > 0
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: A worker pod has restarted more than three times.

  - alert: CDIStorageProfilesIncomplete
    expr: sum by (storageclass, provisioner) (kubevirt_cdi_storageprofile_info{complete="false"} > 0)
    for: 5m
    labels: {severity: info}
    annotations:
      summary: The access and volume modes of the storage class {{ $labels.storageclass }} are not known.

  - alert: CDIDataImportCronOutdated
    expr: sum by (namespace, cron_name) (kubevirt_cdi_dataimportcron_outdated{pending="false"}) > 0
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: The DataImportCron {{ $labels.namespace }}/{{ $labels.cron_name }} is not up to date.

  - alert: CDINoDefaultStorageClass
    expr: >-
      sum(kubevirt_cdi_datavolume_pending) > 0
      unless on() (kubevirt_cdi_storageprofile_info{default="true"} or kubevirt_cdi_storageprofile_info{virtdefault="true"})
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: DataVolumes are waiting for a default storage class.

  - alert: CDIMultipleDefaultVirtStorageClasses
    expr: sum(kubevirt_cdi_storageprofile_info{virtdefault="true"}) > 1
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: Several storage classes are marked as the default for virtual machines.

  - alert: CDIDefaultStorageClassDegraded
    expr: >-
      count(kubevirt_cdi_storageprofile_info{default="true"} or kubevirt_cdi_storageprofile_info{virtdefault="true"})
      unless on() (
      kubevirt_cdi_storageprofile_info{default="true", degraded="false"}
      or kubevirt_cdi_storageprofile_info{virtdefault="true", degraded="false"})
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: The default storage class lacks ReadWriteMany, or cannot clone without copying.

  - alert: CDIVolumeBlocked
    # A worker that fails again and again runs in between, which must not restart the clock.
    expr: max by (namespace, reason) (max_over_time(cdi_unfinished_volumes{state=~"blocked|failed"}[5m])) > 0
    for: BLOCKED_TIME
    labels: {severity: warning}
    annotations:
      summary: "Volumes in the namespace {{ $labels.namespace }} are blocked: {{ $labels.reason }}."
      description: Run `cdi-async status -n {{ $labels.namespace }}` to see which, and what to do.

  - alert: CDICertificateExpiring
    # The operator renews its own with a fifth of their life left, at the latest.
    expr: >-
      min by (namespace, secret) (
      (cdi_certificate_expiration_timestamp_seconds - time())
      / (cdi_certificate_expiration_timestamp_seconds - cdi_certificate_not_before_timestamp_seconds)) < 0.1
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: The certificate in the Secret {{ $labels.secret }} has less than a tenth of its life left.
