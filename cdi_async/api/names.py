"""Well-known labels, annotations and object names. Other programs rely on their exact spelling."""

GROUP = "cdi.kubevirt.io"
API_VERSION = f"{GROUP}/v1beta1"
UPLOAD_GROUP = f"upload.{GROUP}"
UPLOAD_API_VERSION = f"{UPLOAD_GROUP}/v1beta1"

# Objects of the installation.
CONFIG = "config"
CONFIG_MAP = "cdi-config"
API_SERVICE = "cdi-api"
UPLOAD_PROXY_SERVICE = "cdi-uploadproxy"
METRICS_SERVICE = "cdi-prometheus-metrics"
CONTROLLER_LEASE = "cdi-controller-leader-election-helper"
OPERATOR_LEASE = "cdi-operator-leader-election-helper"
SIGNING_KEY = "cdi-api-signing-key"
API_SIGNER = "cdi-apiserver-signer"
API_CERT = "cdi-apiserver-server-cert"
METRICS_CERT = "cdi-metrics-server-cert"
UPLOAD_PROXY_SIGNER = "cdi-uploadproxy-signer"
UPLOAD_PROXY_CERT = "cdi-uploadproxy-server-cert"
UPLOAD_SERVER_SIGNER = "cdi-uploadserver-signer"
UPLOAD_CLIENT_SIGNER = "cdi-uploadserver-client-signer"
UPLOAD_CLIENT_CERT = "cdi-uploadserver-client-cert"

# Feature gates.
HONOR_WAIT_FOR_FIRST_CONSUMER = "HonorWaitForFirstConsumer"
CLAIM_ADOPTION_GATE = "DataVolumeClaimAdoption"

# Labels.
APP_LABEL = "app"
APP = "containerized-data-importer"
ROLE_LABEL = GROUP
IMPORTER_ROLE = "importer"
UPLOAD_SERVER_ROLE = "cdi-upload-server"
CLONE_SOURCE_ROLE = "cdi-clone-source"
CLONE_PREPARATION_ROLE = "cdi-populator-prep"
POLLER_ROLE = "poller"
COMPONENT_LABEL = "app.kubernetes.io/component"
MANAGED_BY_LABEL = "app.kubernetes.io/managed-by"
CONTROLLER_LABELS = {APP_LABEL: APP, COMPONENT_LABEL: "storage", MANAGED_BY_LABEL: "cdi-controller"}
CRON_LABEL = f"{GROUP}/dataImportCron"
CRON_CLEANUP_LABEL = f"{GROUP}/dataImportCron.cleanup"
APPLY_STORAGE_PROFILE_LABEL = f"{GROUP}/applyStorageProfile"
UPLOAD_TARGET_LABEL = f"{GROUP}/uploadTarget"
INSTANCETYPE_LABELS = tuple(
    f"instancetype.kubevirt.io/default-{what}{part}"
    for what in ("instancetype", "preference")
    for part in ("", "-kind")
)
CLONE_SOURCE_LABEL = f"{GROUP}/cloneSourceUID"
OWNER_UID_LABEL = f"{GROUP}/ownerUID"
FILLING_UP_ALERT_LABEL = "alerts.k8s.io/KubePersistentVolumeFillingUp"

# Annotations that request a transfer into a claim.
UPLOAD_TARGET = f"{GROUP}/storage.upload.target"
IMPORT_SOURCE = f"{GROUP}/storage.import.source"
IMPORT_ENDPOINT = f"{GROUP}/storage.import.endpoint"
IMPORT_SECRET = f"{GROUP}/storage.import.secretName"
IMPORT_CERT_CONFIG_MAP = f"{GROUP}/storage.import.certConfigMap"
IMPORT_CHECKSUM = f"{GROUP}/storage.import.checksum"
IMPORT_FORMAT = f"{GROUP}/storage.import.format"
IMPORT_MEMBER = f"{GROUP}/storage.import.member"
IMPORT_CONNECTIONS = f"{GROUP}/storage.import.connections"
MAX_CONNECTIONS = 16  # The highest value of that annotation, and of `--connections`.
IMPORT_INSECURE = f"{GROUP}/storage.import.insecureSkipVerify"
IMPORT_HEADERS = f"{GROUP}/storage.import.extraHeaders"  # Followed by `.0`, `.1` and so on, as is the next.
IMPORT_SECRET_HEADERS = f"{GROUP}/storage.import.secretExtraHeaders"
IMPORT_VALIDATOR = f"{GROUP}/storage.import.sourceValidator"
REGISTRY_PULL_METHOD = f"{GROUP}/storage.import.registryImportMethod"
REGISTRY_IMAGE_STREAM = f"{GROUP}/storage.import.registryImageStream"
REGISTRY_ARCHITECTURE = f"{GROUP}/storage.import.registryImageArchitecture"
IMAGEIO_DISK = f"{GROUP}/storage.import.diskId"
VDDK_MACHINE = f"{GROUP}/storage.import.uuid"
VDDK_BACKING_FILE = f"{GROUP}/storage.import.backingFile"
VDDK_THUMBPRINT = f"{GROUP}/storage.import.vddk.thumbprint"
VDDK_IMAGE = f"{GROUP}/storage.pod.vddk.initimageurl"
VDDK_EXTRA_ARGUMENTS = f"{GROUP}/storage.pod.vddk.extraargs"
REQUEST_HASH = f"{GROUP}/storage.import.requestHash"  # Of the DataVolume's source, to tell when that is corrected.
SPOOL_LIMIT = f"{GROUP}/storage.spoolLimit"
CLONE_REQUEST = "k8s.io/CloneRequest"
CLONE_TOKEN = f"{GROUP}/storage.clone.token"
CONTENT_TYPE = f"{GROUP}/storage.contentType"
BIND_IMMEDIATELY = f"{GROUP}/storage.bind.immediate.requested"
PREALLOCATION_REQUESTED = f"{GROUP}/storage.preallocation.requested"
RETAIN_POD = f"{GROUP}/storage.pod.retainAfterCompletion"
POD_PRIORITY_CLASS = f"{GROUP}/storage.pod.priorityclassname"
POD_SERVICE_ACCOUNT = f"{GROUP}/storage.pod.serviceAccountName"

# Annotations that report the state of a transfer. A condition's key also exists with `.reason` and `.message`.
POD_PHASE = f"{GROUP}/storage.pod.phase"
LEGACY_UPLOAD_POD_PHASE = f"{GROUP}/storage.upload.pod.phase"
POD_READY = f"{GROUP}/storage.pod.ready"
POD_RESTARTS = f"{GROUP}/storage.pod.restarts"
POD_SCHEDULABLE = f"{GROUP}/storage.pod.schedulable"
UPLOAD_POD_NAME = f"{GROUP}/storage.uploadPodName"
UPLOAD_LAST_FAILURE = f"{GROUP}/storage.upload.lastFailure"
IMPORT_POD_NAME = f"{GROUP}/storage.import.importPodName"
REQUIRES_SCRATCH = f"{GROUP}/storage.import.requiresScratch"
SCRATCH_SIZE = f"{GROUP}/storage.import.scratchSize"
POD_REPLACEMENTS = f"{GROUP}/storage.pod.replacements"
FATAL_ERROR = f"{GROUP}/storage.import.fatalError"
PREALLOCATION_APPLIED = f"{GROUP}/storage.preallocation"
RUNNING_CONDITION = f"{GROUP}/storage.condition.running"
BOUND_CONDITION = f"{GROUP}/storage.condition.bound"
SOURCE_RUNNING_CONDITION = f"{GROUP}/storage.condition.source.running"
CLONE_OF = "k8s.io/CloneOf"
VDDK_VERSION = f"{GROUP}/storage.pod.vddk.version"
VDDK_HOST = f"{GROUP}/storage.pod.vddk.host"

# The state of a multi-stage import.
CHECKPOINT_PREFIX = f"{GROUP}/storage.checkpoint."
CURRENT_CHECKPOINT = f"{CHECKPOINT_PREFIX}current"
PREVIOUS_CHECKPOINT = f"{CHECKPOINT_PREFIX}previous"
FINAL_CHECKPOINT = f"{CHECKPOINT_PREFIX}final"
CHECKPOINT_POD = f"{CHECKPOINT_PREFIX}pod.id"
CHECKPOINT_COPIED = f"{CHECKPOINT_PREFIX}copied."  # Followed by the checkpoint's name.
CHECKPOINTS_DONE = f"{CHECKPOINT_PREFIX}done"

# A filled claim's receipt: where its content came from.
SOURCE_DIGEST = f"{GROUP}/storage.source.digest"
SOURCE_ORIGIN = f"{GROUP}/storage.source.origin"
SOURCE_FORMAT = f"{GROUP}/storage.source.format"
SOURCE_SIZE = f"{GROUP}/storage.source.size"
SOURCE_TIME = f"{GROUP}/storage.source.time"
SOURCE_PARENT = f"{GROUP}/storage.source.parent"

# Annotations that tie a claim to its DataVolume.
CREATED_FOR_DATA_VOLUME = f"{GROUP}/createdForDataVolume"
ADOPTED_BY_DATA_VOLUME = f"{GROUP}/adoptedByDataVolume"  # As `<its UID> <the claim's UID>`.
ALLOW_CLAIM_ADOPTION = f"{GROUP}/allowClaimAdoption"
POPULATED_FOR = f"{GROUP}/storage.populatedFor"
PRE_POPULATED = f"{GROUP}/storage.prePopulated"
CHECK_STATIC_VOLUME = f"{GROUP}/storage.checkStaticVolume"
STATIC_VOLUMES = f"{GROUP}/storage.persistentVolumeList"
EXTERNAL_POPULATION = f"{GROUP}/externalPopulation"
DATA_VOLUME_SIZE = f"{GROUP}/storage.dataVolumeSize"  # The size in the spec that the claim was last made to fit.
USE_POPULATOR = f"{GROUP}/storage.usePopulator"
USE_POPULATOR_PROVISIONAL = f"{USE_POPULATOR}.provisional"  # The class is not known yet, so the answer may change.

# Annotations of a populator's target, and of the prime claim that is filled for it.
PRIME_NAME = f"{GROUP}/storage.populator.pvcPrime"
POPULATED_VOLUME = f"{GROUP}/storage.populator.volume"  # The PersistentVolume that was filled.
POPULATOR_PROGRESS = f"{GROUP}/storage.populator.progress"
CLONE_PHASE = f"{GROUP}/clonePhase"
DATA_SOURCE_NAMESPACE = f"{GROUP}/dataSourceNamespace"
POPULATOR_KIND = f"{GROUP}/storage.populator.kind"
PRIME_TARGET = f"{GROUP}/events.source"  # As `<namespace>/<name>`.
SELECTED_NODE = "volume.kubernetes.io/selected-node"

# Annotations that say how a clone is made.
CLONE_SOURCE = f"{GROUP}/storage.clone.source"  # As `pvc <namespace>/<name>` or `snapshot <namespace>/<name>`.
CLONE_SOURCE_SIGNATURE = f"{GROUP}/storage.clone.sourceSignature"  # Proves that the DataSource named that source.
CLONE_TYPE = f"{GROUP}/cloneType"
CLONE_FALLBACK_REASON = f"{GROUP}/cloneFallbackReason"
CLONE_DISK_SIZE = f"{GROUP}/storage.clone.diskSize"  # As `<UID of the source> <bytes>`.
CLONE_SIZE = f"{GROUP}/storage.clone.size"  # What a claim is grown to once the driver has filled it.
TEMPORARY_FOR = f"{GROUP}/storage.clone.temporaryFor"  # As `<kind>/<namespace>/<name>`.
CLONE_RECEIPT = f"{GROUP}/storage.clone.receipt"  # As JSON: what a driver's clone inherits once it is filled.
CLONE_RECEIVER = f"{GROUP}/storage.clone.receiver"  # On a source pod: the run of the server that it sends to.

# Keeps a pod that writes from starting until a controller has checked that its claim is still empty.
SCHEDULING_GATE = f"{GROUP}/claim-check"

# Finalizers, held while a clone has objects outside its own namespace.
CLAIM_FINALIZER = f"{GROUP}/cloneSource"
DATA_VOLUME_FINALIZER = f"{GROUP}/dataVolumeFinalizer"
# Held by a prime claim until its volume, if it was filled, belongs to the target.
PRIME_FINALIZER = f"{GROUP}/populatorPrime"

# Annotations of a DataImportCron, which also has IMPORT_VALIDATOR; and of its poller and imports.
DESIRED_DIGEST = f"{GROUP}/storage.import.sourceDesiredDigest"
POLLED_DIGEST = f"{GROUP}/storage.import.sourcePolledDigest"  # The digest that the validator or checksum is for.
SOURCE_CHECKSUM = f"{GROUP}/storage.import.sourceChecksum"
CHECKSUM_URL = f"{GROUP}/storage.import.checksumURL"
LAST_POLL = f"{GROUP}/storage.import.lastCronTime"
NEXT_POLL = f"{GROUP}/storage.import.nextCronTime"
POLL_FAILURES = f"{GROUP}/storage.import.pollFailures"
POLL_ERROR = f"{GROUP}/storage.import.pollError"
POLL_ID = f"{GROUP}/storage.import.pollTurn"  # On a poller: which poll it was started for.
IMAGE_STREAM_REFERENCE = f"{GROUP}/storage.import.imageStreamDockerRef"
CRON_SCHEDULE = f"{GROUP}/storage.import.scheduleHash"  # This and the next two tell an edit of the spec.
CRON_TEMPLATE = f"{GROUP}/storage.import.templateHash"
CRON_DISK = f"{GROUP}/storage.import.diskHash"
CRON_STORAGE_CLASS = f"{GROUP}/storage.import.storageClass"
RESTRICTED_PINS = f"{GROUP}/storage.import.restrictedPins"  # Only those who may clone it keep it from deletion.
LAST_USE = f"{GROUP}/storage.import.lastUseTime"
SOURCE_VOLUME_MODE = f"{GROUP}/storage.import.sourceVolumeMode"
ADVISED_RESTORE_SIZE = f"{GROUP}/storage.import.advisedRestoreSize"

# Annotations on other objects.
CREATED_BY_UPLOAD_CONTROLLER = f"{GROUP}/storage.createdByUploadController"
POD_SETTINGS = f"{GROUP}/storage.pod.settings"
POD_CLIENT_CA = f"{GROUP}/storage.pod.clientCA"
UPLOAD_SERVER_RUN = f"{GROUP}/storage.upload.serverRun"
POD_SIZES = f"{GROUP}/storage.pod.sizes"
POD_TAKES_OPTIONS = f"{GROUP}/storage.pod.takesOptions"  # On an upload pod that honours a checksum and a member.
CONFIG_AUTHORITY = f"{GROUP}/configAuthority"
MINIMUM_CLAIM_SIZE = f"{GROUP}/minimumSupportedPvcSize"
CERT_CONFIG = f"operator.{GROUP}/certConfig"
DEFAULT_SNAPSHOT_CLASS = "snapshot.storage.kubernetes.io/is-default-class"
CLONE_STRATEGY = f"{GROUP}/clone-strategy"
CRON_READ_WRITE_ONCE = f"{GROUP}/useReadWriteOnceForDataImportCron"
CRON_SNAPSHOT_CLASS = f"{GROUP}/snapshotClassForDataImportCron"
DEFAULT_CLASS = "storageclass.kubernetes.io/is-default-class"
DEFAULT_VIRT_CLASS = "storageclass.kubevirt.io/is-default-virt-class"
