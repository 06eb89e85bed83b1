"""Who may do what: each component's rights, the roles for users, and the operator's own.

Kubernetes lets the operator grant only what it holds, so the chart's roles are made from this module. After a change:

    python -m cdi_async.reconcilers.operator.rbac > charts/cdi-async/files/operator-rules.yaml
"""

from collections import defaultdict
from typing import NamedTuple

from cdi_async import installation
from cdi_async.api import names
from cdi_async.reconcilers.operator.manifests import manifest
from cdi_async.runtime.objects import Json, Kind

_RBAC = "rbac.authorization.k8s.io"
_CDI = names.GROUP
READ = "get list watch"
WRITE = "create update delete"


def rule(group: str, resources: str, verbs: str, only: str = "") -> Json:
    """An RBAC rule. `resources`, `verbs` and `only` (the resourceNames) are separated by spaces."""
    granted = {"apiGroups": [group], "resources": resources.split(), "verbs": verbs.split()}
    return granted | ({"resourceNames": only.split()} if only else {})


class Rights(NamedTuple):
    cluster: tuple[Json, ...]
    namespaced: tuple[Json, ...] = ()  # In the install namespace.


def _lease(name: str) -> tuple[Json, ...]:
    return rule("coordination.k8s.io", "leases", "create"), rule("coordination.k8s.io", "leases", "get update", name)


CONTROLLER = Rights(
    cluster=(
        rule("", "events", "list create patch"),
        rule("", "persistentvolumeclaims", f"{READ} create patch delete"),
        rule("", "persistentvolumes", f"{READ} patch"),  # A populator hands its volume to the target.
        rule("", "pods services", f"{READ} create delete"),
        rule("", "pods", "patch"),  # To remove a worker's scheduling gate.
        rule("", "limitranges", "list"),  # When a worker is refused, to make it fit.
        rule("", "pods/log", "get"),  # Workers report their progress there.
        rule("", "secrets", "create"),  # A worker's certificate. Any other verb, even delete, can reveal a Secret.
        # The trusted CAs are copied beside workers, and OpenShift's are in another namespace.
        rule("", "configmaps", "get create delete"),
        rule("storage.k8s.io", "storageclasses csidrivers", READ),
        # A clone mirrors a snapshot into its own namespace.
        rule("snapshot.storage.k8s.io", "volumesnapshotcontents", f"{READ} create delete"),
        rule("snapshot.storage.k8s.io", "volumesnapshots volumesnapshotclasses", READ),
        rule("config.openshift.io", "proxies", READ),
        rule(_CDI, "cdis", READ),
        rule(_CDI, "cdiconfigs", f"{READ} create patch"),
        rule(_CDI, "cdiconfigs", "delete", names.CONFIG),  # OpenShift asks this of whoever sets an object's owner.
        rule(_CDI, "datavolumes datasources", f"{READ} patch"),
        rule(_CDI, "volumeimportsources volumeuploadsources volumeclonesources", f"{READ} create delete"),
        rule(_CDI, "storageprofiles", f"{READ} create patch delete"),
        rule(_CDI, "datavolumes/status storageprofiles/status", "patch"),
        # A DataImportCron makes, labels and collects its imports, once its account is found to have the right.
        rule(_CDI, "dataimportcrons", f"{READ} patch"),
        rule(_CDI, "dataimportcrons/finalizers", "update"),
        rule("image.openshift.io", "imagestreams", "get"),
        rule(_CDI, "datavolumes datasources", "create delete"),
        rule("snapshot.storage.k8s.io", "volumesnapshots", "create patch delete"),
        rule("authorization.k8s.io", "subjectaccessreviews", "create"),
        # Some clusters let only those who hold this make an object the owner of another.
        rule("", "persistentvolumeclaims/finalizers", "update"),
        rule(_CDI, "cdis/finalizers datavolumes/finalizers", "update"),
    ),
    namespaced=(
        *_lease(names.CONTROLLER_LEASE),
        rule("", "secrets", READ),
        rule("", "configmaps", f"{READ} create patch delete"),
        rule("networking.k8s.io", "ingresses", READ),
        rule("gateway.networking.k8s.io", "httproutes", READ),
        rule("route.openshift.io", "routes", READ),
    ),
)

API_SERVER = Rights(
    cluster=(
        rule("authorization.k8s.io", "subjectaccessreviews", "create"),
        rule("", "configmaps", READ, "extension-apiserver-authentication"),
        rule("", "persistentvolumes", "list"),
        rule("storage.k8s.io", "storageclasses", "list"),
        rule(_CDI, "cdiconfigs", READ),
        rule(_CDI, "datavolumes", "list"),
        rule(_CDI, "storageprofiles datasources", "get"),
        rule("", "namespaces", "get"),
        # A clone's claim that has no size gets that of its source.
        rule(_CDI, "volumeclonesources", "get"),
        rule("", "persistentvolumeclaims", "get"),
        rule("snapshot.storage.k8s.io", "volumesnapshots", "get"),
    ),
)

UPLOAD_PROXY = Rights(
    cluster=(
        rule("", "persistentvolumeclaims", "get"),
        rule(_CDI, "cdiconfigs", READ),
    ),
)

# For a component that asks who may read its metrics.
REVIEWS = (
    rule("authentication.k8s.io", "tokenreviews", "create"),
    rule("authorization.k8s.io", "subjectaccessreviews", "create"),
)

# The Deployment (and Role), its account (and ClusterRoleBinding), its ClusterRole, and its rights.
_COMPONENTS = (
    (installation.CONTROLLER, installation.CONTROLLER_ACCOUNT, "cdi", CONTROLLER),
    (installation.API_SERVER, installation.API_SERVER, installation.API_SERVER, API_SERVER),
    (installation.UPLOAD_PROXY, installation.UPLOAD_PROXY, installation.UPLOAD_PROXY, UPLOAD_PROXY),
)

# Kinds that we do not serve are here too: after a takeover their CRDs stay, and users must be able to clear them.
_SOURCES = "volumeimportsources volumeuploadsources volumeclonesources"
_VOLUMES = f"datavolumes dataimportcrons datasources {_SOURCES}"
_VIEWED = f"cdiconfigs dataimportcrons datasources datavolumes objecttransfers storageprofiles {_SOURCES}"
_POPULATORS = (f"forklift.{_CDI}", "ovirtvolumepopulators openstackvolumepopulators")
_CLONE_SOURCE = rule(_CDI, "datavolumes/source", "create")
_EDIT = (
    rule(_CDI, _VOLUMES, "*"),
    rule(names.UPLOAD_GROUP, "uploadtokenrequests", "*"),
    rule(*_POPULATORS, "*"),
    _CLONE_SOURCE,
)
_USER_ROLES = {
    "admin": _EDIT,
    "edit": _EDIT,
    "view": (rule(_CDI, _VIEWED, READ), rule(*_POPULATORS, READ)),
    "clone-sourcer": (_CLONE_SOURCE,),
    "config-reader": (rule(_CDI, "cdiconfigs storageprofiles", READ),),
}

# What the operator and the chart's hooks use themselves.
_OPERATOR = Rights(
    cluster=(
        *REVIEWS,
        rule("apiextensions.k8s.io", "customresourcedefinitions", f"{READ} create update patch"),
        rule("apiextensions.k8s.io", "customresourcedefinitions/status", "patch"),
        rule("apiregistration.k8s.io", "apiservices", f"{READ} {WRITE}"),
        rule(
            "admissionregistration.k8s.io", " ".join(kind.plural for kind in installation.WEBHOOKS), f"{READ} {WRITE}"
        ),
        rule(_RBAC, "clusterroles clusterrolebindings", f"{READ} {WRITE}"),
        rule("scheduling.k8s.io", "priorityclasses", "get"),
        rule("security.openshift.io", "securitycontextconstraints", "get list create update"),
        rule("", "events", "create patch"),
        rule("", "pods services", "list delete"),
        rule("", "persistentvolumeclaims", "get list patch"),
        rule("", "persistentvolumes", "get patch"),
        rule("populator.storage.k8s.io", "volumepopulators", "list create"),
        rule(_CDI, "cdis", f"{READ} {WRITE} patch"),
        rule(_CDI, "cdis/status", "patch"),
        rule(_CDI, "cdis/finalizers", "update"),
        rule(_CDI, "cdiconfigs storageprofiles", f"{READ} patch"),
    ),
    namespaced=(
        *_lease(names.OPERATOR_LEASE),
        rule("", "serviceaccounts services", f"{READ} {WRITE}"),
        rule("", "secrets configmaps", f"{READ} {WRITE} patch"),
        rule("", "pods", f"{READ} patch"),
        rule("apps", "deployments", f"{READ} {WRITE}"),
        rule("apps", "deployments/finalizers", "update"),
        rule("batch", "cronjobs jobs", "get list delete"),
        rule(_RBAC, "roles rolebindings", f"{READ} {WRITE}"),
        rule("route.openshift.io", "routes", f"list {WRITE}"),
        rule("route.openshift.io", "routes/custom-host", "create update"),
    ),
)


def objects(namespace: str, *, metrics_authenticated: bool = False) -> list[Json]:
    def bound(role: Kind, binding: Kind, role_name: str, name: str, rules: tuple[Json, ...], to: Json) -> list[Json]:
        reference = {"apiGroup": _RBAC, "kind": role.name, "name": role_name}
        return [
            manifest(role, role_name, namespace, rules=list(rules)),
            manifest(binding, name, namespace, roleRef=reference, subjects=[to]),
        ]

    cluster_wide = installation.CLUSTER_ROLE, installation.CLUSTER_ROLE_BINDING
    made = []
    for name, account, cluster_role, rights in _COMPONENTS:
        subject = {"kind": "ServiceAccount", "name": account, "namespace": namespace}
        made.append(manifest(installation.SERVICE_ACCOUNT, account, namespace))
        reviews = (each for each in REVIEWS if metrics_authenticated and each not in rights.cluster)
        made += bound(*cluster_wide, cluster_role, account, (*rights.cluster, *reviews), subject)
        if rights.namespaced:
            made += bound(installation.ROLE, installation.ROLE_BINDING, name, name, rights.namespaced, subject)
    for role, rules in _USER_ROLES.items():
        name = f"{_CDI}:{role}"
        if role == "config-reader":
            everyone = {"apiGroup": _RBAC, "kind": "Group", "name": "system:authenticated"}
            made += bound(*cluster_wide, name, name, rules, everyone)
        else:
            labels = {f"{_RBAC}/aggregate-to-{role}": "true"} if role in ("admin", "edit", "view") else {}
            made.append(manifest(installation.CLUSTER_ROLE, name, labels=labels, rules=list(rules)))
    return made


def operator_rules() -> dict[str, list[Json]]:
    """What the operator uses and what it grants, with one rule for each resource."""
    holders = [_OPERATOR, *(rights for *_, rights in _COMPONENTS), *map(Rights, _USER_ROLES.values())]
    return {
        "cluster": _combined([each for rights in holders for each in rights.cluster]),
        "namespaced": _combined([each for rights in holders for each in rights.namespaced]),
    }


def _combined(rules: list[Json]) -> list[Json]:
    verbs: dict[tuple[str, str, str], set[str]] = defaultdict(set)
    for each in rules:
        for resource in each["resources"]:
            verbs[each["apiGroups"][0], resource, " ".join(each.get("resourceNames", ()))].update(each["verbs"])
    return [
        rule(group, resource, "*" if "*" in granted else " ".join(sorted(granted)), only)
        for (group, resource, only), granted in sorted(verbs.items())
    ]


if __name__ == "__main__":
    import json

    print("# Made by `python -m cdi_async.reconcilers.operator.rbac`. Edit that module, not this file.")
    for scope, granted_rules in operator_rules().items():
        print(f"{scope}:", *(f"  - {json.dumps(each)}" for each in granted_rules), sep="\n")
