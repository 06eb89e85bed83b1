import msgspec
import pytest

from cdi_async.api.cdi import CDI
from cdi_async.api.cdiconfig import CDIConfig, CDIConfigSpec, CDIConfigStatus
from cdi_async.api.network import ClusterProxy
from cdi_async.reconcilers.config.decide import LABELS, Observed, changes, status_for
from tests.support.structs import make, plain

DEFAULTS = {
    "importProxy": {"HTTPProxy": "", "HTTPSProxy": "", "noProxy": "", "trustedCAProxy": ""},
    "defaultPodResourceRequirements": {
        "limits": {"cpu": "750m", "memory": "600M"},
        "requests": {"cpu": "100m", "memory": "60M"},
    },
    "filesystemOverhead": {"global": "0.06"},
}
EXPOSED = Observed(proxy_host="found", proxy_ca="PEM")
OPENSHIFT = make(
    ClusterProxy, spec={"trustedCA": {"name": "ca"}}, status={"httpProxy": "h", "httpsProxy": "s", "noProxy": "n"}
)
FROM_OPENSHIFT = {"HTTPProxy": "h", "HTTPSProxy": "s", "noProxy": "n"}

CASES = {
    "nothing is set": ({}, Observed(), {}),
    "a host was found": ({}, EXPOSED, {"uploadProxyURL": "found", "uploadProxyCA": "PEM"}),
    "an override is verbatim": (
        {"uploadProxyURLOverride": "https://u:1/"},
        EXPOSED,
        {"uploadProxyURL": "https://u:1/"},
    ),
    "an empty override ends the search": ({"uploadProxyURLOverride": ""}, EXPOSED, {"uploadProxyURL": ""}),
    "a scratch class that is not there": ({"scratchSpaceStorageClass": "a"}, Observed(), {}),
    "a scratch class that is": (
        {"scratchSpaceStorageClass": "a"},
        Observed(["a"]),
        {"scratchSpaceStorageClass": "a", "filesystemOverhead": {"global": "0.06", "storageClass": {"a": "0.06"}}},
    ),
    "overhead covers exactly the classes that exist": (
        {"filesystemOverhead": {"global": "0.1", "storageClass": {"a": "bad", "b": "0", "gone": "0.5"}}},
        Observed(["a", "b", "c"]),
        {"filesystemOverhead": {"global": "0.1", "storageClass": {"a": "0.1", "b": "0", "c": "0.1"}}},
    ),
    "an invalid global overhead": ({"filesystemOverhead": {"global": "7"}}, Observed(), {}),
    "each amount is replaced separately": (
        {"podResourceRequirements": {"limits": {"cpu": 2, "gpu": "1"}, "requests": {"memory": "0", "cpu": "1e999"}}},
        Observed(),
        {
            "defaultPodResourceRequirements": {
                "limits": {"cpu": "2", "memory": "600M"},
                "requests": {"cpu": "100m", "memory": "0"},
            }
        },
    ),
    "no preallocation is unset": ({"preallocation": False}, Observed(), {}),
    "copies": (
        {"preallocation": True, "imagePullSecrets": [{"name": "s"}], "featureGates": ["Gate"]},
        Observed(),
        {"preallocation": True, "imagePullSecrets": [{"name": "s"}]},
    ),
    "OpenShift's proxy": (
        {},
        Observed(cluster_proxy=OPENSHIFT, cluster_proxy_ca_usable=True),
        {"importProxy": {**FROM_OPENSHIFT, "trustedCAProxy": "ca"}},
    ),
    "a CA that could not be copied is not named": (
        {},
        Observed(cluster_proxy=OPENSHIFT),
        {"importProxy": {**FROM_OPENSHIFT, "trustedCAProxy": ""}},
    ),
    "the spec's proxy is not merged": (
        {"importProxy": {"trustedCAProxy": "own"}},
        Observed(cluster_proxy=OPENSHIFT),
        {"importProxy": {"trustedCAProxy": "own"}},
    ),
    "an empty proxy is none": ({"importProxy": {}}, Observed(cluster_proxy=OPENSHIFT), {"importProxy": {}}),
}


@pytest.mark.parametrize(("spec", "found", "status"), CASES.values(), ids=CASES)
def test_the_status_follows_spec_and_cluster(spec, found, status):
    stale = CDIConfigStatus(upload_proxy_url="stale", upload_proxy_ca="stale", preallocation=True)
    assert plain(status_for(msgspec.convert(spec, CDIConfigSpec), found, stale)) == DEFAULTS | status


def test_another_spelling_of_a_quantity_is_no_change():
    amounts = {"limits": {"cpu": "0.75", "memory": "600000k"}, "requests": {"cpu": "100m", "memory": 60_000_000}}
    config = make(CDIConfig, labels=LABELS, status=DEFAULTS | {"defaultPodResourceRequirements": amounts})
    assert changes(config, config.spec, status_for(config.spec, Observed(), config.status), None) == {}


def owner(kind, uid, controller=True):
    return {"apiVersion": "v1", "kind": kind, "name": "x", "uid": uid, "controller": controller}


@pytest.mark.parametrize(
    ("owners", "metadata", "after"),
    [
        ([], {}, ["new"]),
        ([owner("CDI", "old"), owner("App", "app", controller=False)], {}, ["app", "new"]),
        ([owner("CDI", "new")], {}, []),
        ([owner("App", "app")], {}, []),
        ([], {"deletionTimestamp": "2030-01-01T00:00:00Z"}, []),
    ],
)
def test_the_active_resource_becomes_the_owner(owners, metadata, after):
    config = make(CDIConfig, labels=LABELS, metadata={"ownerReferences": owners})
    patch = changes(config, config.spec, config.status, make(CDI, metadata={"uid": "new", **metadata}))
    assert [each["uid"] for each in patch.get("metadata", {}).get("ownerReferences", [])] == after


def test_only_missing_labels_are_added():
    config = make(CDIConfig, labels={"app.kubernetes.io/managed-by": "Helm"})
    added = changes(config, config.spec, config.status, None)["metadata"]["labels"]
    assert sorted(added) == ["app", "app.kubernetes.io/component", "cdi.kubevirt.io"]
