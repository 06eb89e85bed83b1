import pytest

from cdi_async.api import names
from cdi_async.api.core import Pod
from cdi_async.api.storage import Claim
from cdi_async.protocol.outcomes import Receipt
from cdi_async.storage import receipt
from tests.support.structs import make

FILE, IMAGE, INDEX = (f"sha256:{digit * 64}" for digit in "123")


@pytest.mark.parametrize(
    ("url", "origin"),
    [
        (" https://me:p@ss@host:8443/a.img?X-Amz-Signature=s#s\n", "https://host:8443/a.img"),
        ("https://host?mail=me@secret", "https://host"),
        ("https://host/get?next=https://me:secret@other/a", "https://host/get"),
        (f"docker://registry/disk@{IMAGE}", f"docker://registry/disk@{IMAGE}"),
    ],
)
def test_an_origin_has_no_secrets(url, origin):
    assert receipt.without_secrets(url) == origin


NODE = {names.IMPORT_SOURCE: "registry", names.REGISTRY_PULL_METHOD: "node"}
REQUESTS = {
    "an upload": ({names.UPLOAD_TARGET: ""}, "upload", FILE),
    "a blank disk": ({names.IMPORT_SOURCE: "none"}, "blank", FILE),
    "a tag that the node pulled": ({**NODE, names.IMPORT_ENDPOINT: "docker://r/d:1"}, "docker://r/d:1", IMAGE),
    "a digest that it pulled": (
        {**NODE, names.IMPORT_ENDPOINT: f"docker://r/d@{INDEX}"},
        f"docker://r/d@{INDEX}",
        INDEX,
    ),
}


@pytest.mark.parametrize(("request_", "origin", "digest"), REQUESTS.values(), ids=REQUESTS)
def test_the_origin_and_the_digest_follow_the_request(request_, origin, digest):
    statuses = [
        {"name": "importer", "imageID": f"cdi@sha256:{'4' * 64}"},
        {"name": "server", "imageID": f"r/d@{IMAGE}"},
    ]
    pod = make(Pod, status={"containerStatuses": statuses})
    found = receipt.of_worker(None, make(Claim, annotations=request_), pod, Receipt(digest=FILE))
    assert (found[names.SOURCE_ORIGIN], found[names.SOURCE_DIGEST]) == (origin, digest)
