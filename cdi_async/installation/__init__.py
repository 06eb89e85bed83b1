"""The kinds and objects of an installation, and the labels and annotations that the operator puts on them."""

from cdi_async.api import names
from cdi_async.api.core import ConfigMap, Secret, Service
from cdi_async.api.network import Route
from cdi_async.runtime import crd
from cdi_async.runtime.objects import Kind

_RBAC = "rbac.authorization.k8s.io/v1"
_ADMISSION = "admissionregistration.k8s.io/v1"

SERVICE = Service.kind
SECRET = Secret.kind
CONFIG_MAP = ConfigMap.kind
ROUTE = Route.kind
SERVICE_ACCOUNT = Kind("v1", "ServiceAccount", "serviceaccounts")
DEPLOYMENT = Kind("apps/v1", "Deployment", "deployments")
ROLE = Kind(_RBAC, "Role", "roles")
ROLE_BINDING = Kind(_RBAC, "RoleBinding", "rolebindings")
CLUSTER_ROLE = Kind(_RBAC, "ClusterRole", "clusterroles", namespaced=False)
CLUSTER_ROLE_BINDING = Kind(_RBAC, "ClusterRoleBinding", "clusterrolebindings", namespaced=False)
API_SERVICE = Kind("apiregistration.k8s.io/v1", "APIService", "apiservices", namespaced=False)
MUTATING_WEBHOOK = Kind(_ADMISSION, "MutatingWebhookConfiguration", "mutatingwebhookconfigurations", namespaced=False)
VALIDATING_WEBHOOK = Kind(
    _ADMISSION, "ValidatingWebhookConfiguration", "validatingwebhookconfigurations", namespaced=False
)
CRD = crd.CRD
PRIORITY_CLASS = Kind("scheduling.k8s.io/v1", "PriorityClass", "priorityclasses", namespaced=False)
CRON_JOB = Kind("batch/v1", "CronJob", "cronjobs")
JOB = Kind("batch/v1", "Job", "jobs")
SCC = Kind("security.openshift.io/v1", "SecurityContextConstraints", "securitycontextconstraints", namespaced=False)
VOLUME_POPULATOR = Kind("populator.storage.k8s.io/v1beta1", "VolumePopulator", "volumepopulators", namespaced=False)

WEBHOOKS = (MUTATING_WEBHOOK, VALIDATING_WEBHOOK)

OPERATOR = "cdi-operator"
CONTROLLER = "cdi-deployment"
CONTROLLER_ACCOUNT = "cdi-sa"
API_SERVER = "cdi-apiserver"
UPLOAD_PROXY = "cdi-uploadproxy"
UPLOAD_API = f"v1beta1.{names.UPLOAD_GROUP}"

FINALIZER = f"operator.{names.GROUP}"
CREATE_VERSION_LABEL = f"{FINALIZER}/createVersion"
UPDATE_VERSION_LABEL = f"{FINALIZER}/updateVersion"
LAST_APPLIED = f"{FINALIZER}/lastAppliedConfiguration"
# On the CDI resource, once we have deployed it: version numbers in its status are ours, not upstream's.
IMPLEMENTATION = f"{FINALIZER}/implementation"
OURS = "cdi-async"
# On the CDI resource: names the operator's settings that were last rolled out in full.
ROLLOUT = f"{FINALIZER}/rollout"
# A label on a CRD: the version of ours that wrote it.
CRD_VERSION = f"{FINALIZER}/cdiAsyncVersion"

ENDPOINT_SELECTOR = f"{names.ROLE_LABEL}={names.API_SERVICE}"
_WORKER_ROLES = (
    names.IMPORTER_ROLE,
    names.UPLOAD_SERVER_ROLE,
    names.CLONE_SOURCE_ROLE,
    names.CLONE_PREPARATION_ROLE,
    names.POLLER_ROLE,
)
WORKER_SELECTOR = f"{names.APP_LABEL}={names.APP},{names.ROLE_LABEL} in ({','.join(_WORKER_ROLES)})"
