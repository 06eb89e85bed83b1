import pytest

from cdi_async.api import names
from cdi_async.api.storage import Claim
from cdi_async.reconcilers.pvc.imports import pod_plan
from cdi_async.storage.config import Config
from cdi_async.transfer.pod import volume_of, worker_pod
from cdi_async.transfer.pod_settings import settings_digest
from cdi_async.transfer.settings import Settings
from tests.support.structs import make

CONFIG, SETTINGS = Config.of(None), Settings()
HTTP = {names.IMPORT_ENDPOINT: "https://example.com/disk.img"}
REGISTRY = {names.IMPORT_SOURCE: "registry", names.IMPORT_ENDPOINT: "docker://example.com/disk"}
NODE = REGISTRY | {names.REGISTRY_PULL_METHOD: "node"}
CORRECTIONS = [
    (HTTP, names.IMPORT_ENDPOINT, "https://example.com/other.img"),
    (HTTP, f"{names.IMPORT_HEADERS}.0", "Accept: */*"),
    (HTTP, f"{names.IMPORT_SECRET_HEADERS}.3", "token"),
    (HTTP, names.IMPORT_CHECKSUM, "md5:00"),
    (HTTP, names.IMPORT_VALIDATOR, "etag"),
    (HTTP, names.IMPORT_FORMAT, "raw"),
    (HTTP, names.SPOOL_LIMIT, "1Mi"),
    (HTTP, names.SCRATCH_SIZE, "1000"),
    (HTTP, "k8s.v1.cni.cncf.io/networks", "storage"),
    (REGISTRY, names.REGISTRY_PULL_METHOD, "node"),
    (REGISTRY, names.REGISTRY_ARCHITECTURE, "arm64"),
    (NODE, names.REGISTRY_ARCHITECTURE, "arm64"),
    (NODE, names.IMPORT_ENDPOINT, "docker://example.com/other"),
]


def digest(annotations):
    return settings_digest(make(Claim, "disk", annotations=annotations), CONFIG, SETTINGS)


def pod(annotations):
    claim = make(Claim, "disk", annotations=annotations)
    return worker_pod("importer", pod_plan(claim, CONFIG, None), claim, CONFIG, SETTINGS)


@pytest.mark.parametrize(("before", "key", "value"), CORRECTIONS)
def test_a_correction_changes_the_digest(before, key, value):
    assert digest(before | {key: value}) != digest(before)


@pytest.mark.parametrize("before", [HTTP, REGISTRY, NODE])
def test_every_known_annotation_that_changes_an_importer_changes_the_digest(before):
    keys = {value for value in vars(names).values() if isinstance(value, str) and "/" in value}
    keys.remove(names.REQUIRES_SCRATCH)  # The controller sets it, between one pod and the next.
    keys.remove(names.CURRENT_CHECKPOINT)  # It supersedes even a healthy worker.
    edits = [before | {key: value} for key in sorted(keys) for value in ("true", "1Mi", "node", "archive")]
    shaping = [after for after in edits if pod(after) != pod(before)]
    assert shaping
    assert [after for after in shaping if digest(after) == digest(before)] == []


def test_what_the_controller_reports_does_not_change_the_digest():
    conditions = [f"{names.RUNNING_CONDITION}{part}" for part in ("", ".reason", ".message")]
    pod_state = (names.POD_PHASE, names.POD_READY, names.POD_RESTARTS, names.POD_REPLACEMENTS, names.IMPORT_POD_NAME)
    assert digest(HTTP | dict.fromkeys((*conditions, *pod_state, names.BOUND_CONDITION), "1")) == digest(HTTP)


def test_the_format_may_be_in_any_case():
    assert volume_of(make(Claim, "disk", annotations={names.IMPORT_FORMAT: " RAW\n"}), CONFIG).format == "raw"
