import pytest

from cdi_async.api import names
from cdi_async.api.storage import Claim
from cdi_async.storage.requests import Request, requests
from tests.support.structs import make

URL = {names.IMPORT_ENDPOINT: "https://example.com/disk.img"}
CASES = {
    "a plain claim": ({}, set()),
    "a URL": (URL, {Request.IMPORT}),
    "two at once": (URL | {names.UPLOAD_TARGET: ""}, {Request.IMPORT, Request.UPLOAD}),
    "a restored claim": (URL | {names.POPULATED_FOR: "disk"}, set()),
    "a populator's prime claim": (URL | {names.POPULATOR_KIND: "VolumeImportSource"}, {Request.IMPORT}),
}


@pytest.mark.parametrize(("annotations", "asked"), CASES.values(), ids=CASES)
def test_what_a_claim_asks_for(annotations, asked):
    assert requests(make(Claim, "disk", annotations=annotations)) == asked
