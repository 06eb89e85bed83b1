import msgspec
import pytest

from cdi_async.api import names
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim
from cdi_async.clone.request import expected_annotation, request_of
from cdi_async.storage.data_volume_request import corrections, edited_request

URL, OTHER = "https://example.com/a", "https://user:password@example.com/b"
HTTP = {"source": {"http": {"url": URL, "extraHeaders": ["A: b"]}}}
HEADER = f"{names.IMPORT_HEADERS}.0"
IMPORT = {names.IMPORT_SOURCE: "http", names.IMPORT_ENDPOINT: URL, HEADER: "A: b"}
EDITED = {**IMPORT, names.IMPORT_ENDPOINT: OTHER}
GOLDEN = {"namespace": "images", "name": "golden"}
REFERENCE = {"sourceRef": {"kind": "DataSource", "name": "linux"}}
OWNER = {"apiVersion": names.API_VERSION, "kind": "DataVolume", "name": "disk", "uid": "1", "controller": True}


def pair(spec, on_claim, *, on_volume=None, owners=(OWNER,)):
    volume = {"metadata": {"name": "disk", "namespace": "ns", "uid": "1", "annotations": on_volume or {}}, "spec": spec}
    on_claim = {names.CREATED_FOR_DATA_VOLUME: "1", **on_claim}
    claim = {"metadata": {"name": "disk", "namespace": "ns", "annotations": on_claim, "ownerReferences": owners}}
    return msgspec.convert(volume, DataVolume), msgspec.convert(claim, Claim)


CASES = {
    "as it was made": (pair(HTTP, IMPORT), {}),
    "another URL": (pair(HTTP, EDITED), {names.IMPORT_ENDPOINT: URL}),
    "another kind of source": (pair(HTTP, {**IMPORT, names.IMPORT_SOURCE: "none"}), {names.IMPORT_SOURCE: "http"}),
    "another header": (
        pair(HTTP, {**IMPORT, HEADER: "Host: b", f"{names.IMPORT_HEADERS}.1": "C: d"}),
        {HEADER: "A: b", f"{names.IMPORT_HEADERS}.1": None},
    ),
    "another content type": (pair(HTTP, {**IMPORT, names.CONTENT_TYPE: "archive"}), {names.CONTENT_TYPE: "kubevirt"}),
    "a cron's validator removed": (
        pair(HTTP, IMPORT, on_volume={names.IMPORT_VALIDATOR: "etag"}),
        {names.IMPORT_VALIDATOR: "etag"},
    ),
    "an annotation of the DataVolume does not outrank its spec": (pair(HTTP, IMPORT, on_volume=EDITED), {}),
    "an import in place of an upload": (
        pair({"source": {"upload": {}}}, {names.IMPORT_ENDPOINT: OTHER}),
        {names.IMPORT_ENDPOINT: None, names.UPLOAD_TARGET: ""},
    ),
    "another claim to copy": (
        pair({"source": {"pvc": GOLDEN}}, {names.CLONE_REQUEST: "ns/mine"}),
        {names.CLONE_REQUEST: "images/golden"},
    ),
    "a snapshot's copy": (pair({"source": {"snapshot": GOLDEN}}, {names.CLONE_REQUEST: "images/tmp-source-pvc-1"}), {}),
    "another claim than is pinned": (
        pair(REFERENCE, {names.CLONE_REQUEST: "ns/mine"}, on_volume={names.CLONE_SOURCE: "pvc ns/golden"}),
        {names.CLONE_REQUEST: "ns/golden"},
    ),
    "a clone that CDI began": (pair(REFERENCE, {names.CLONE_REQUEST: "ns/golden"}), {}),
    "an upload over what a populator fills": (pair({}, {names.UPLOAD_TARGET: ""}), {names.UPLOAD_TARGET: None}),
    "work that was called off is not begun again": (pair(HTTP, {}), {}),
    "a format chosen on the claim": (pair(HTTP, {**IMPORT, names.IMPORT_FORMAT: "raw"}), {}),
    "a Secret that the DataVolume's annotation names": (
        pair(HTTP, {**IMPORT, names.IMPORT_SECRET: "a"}, on_volume={names.IMPORT_SECRET: "a"}),
        {},
    ),
    "a restored claim": (pair(HTTP, {**EDITED, names.POPULATED_FOR: "disk"}), {}),
    "a filled claim": (pair(HTTP, {**EDITED, names.POD_PHASE: "Succeeded"}), {}),
    "an adopted claim": (pair(HTTP, {**EDITED, names.CREATED_FOR_DATA_VOLUME: "2"}), {}),
    "a detached claim": (pair(HTTP, EDITED, owners=()), {}),
}


@pytest.mark.parametrize(("objects", "expected"), CASES.values(), ids=CASES)
def test_a_claim_asks_for_what_its_data_volume_does(objects, expected):
    volume, claim = objects
    clone_request = expected_annotation(request_of(volume), claim)
    assert corrections(volume, claim, clone_request) == expected
    assert bool(edited_request(volume, claim, clone_request)) == bool(expected)


def test_the_message_names_the_annotation_and_not_its_value():
    message = edited_request(*pair(HTTP, EDITED)).message
    assert names.IMPORT_ENDPOINT in message
    assert "example.com" not in message
