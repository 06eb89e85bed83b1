"""The real `cdi-async worker import`, as a process, with its job and mounts as a pod has them."""

import base64
import hashlib
import json

import pytest

from cdi_async.images import SettingError
from cdi_async.protocol.jobs import JOB_VARIABLE, ImportJob, Origin, Volume
from cdi_async.workers import importer
from cdi_async.workers.origin import source_of
from tests.support.disks import MIB, converted, disk
from tests.support.image_server import File, answer, self_signed, serving
from tests.support.program import CDI_ASYNC, run

DATA = disk(2 * MIB)


@pytest.fixture
async def server():
    async with serving() as running:
        yield running


def mounted(directory, files):
    """As the kubelet lays out a Secret or ConfigMap."""
    (directory / "..data").mkdir(parents=True)
    for name, text in files.items():
        (directory / "..data" / name).write_text(text)
        (directory / name).symlink_to(f"..data/{name}")
    return str(directory)


async def work(directory, origin, *, mib=4, spool_limit=MIB, **variables):
    """The exit status, the outcome and the log."""
    (data := directory / "data").mkdir(exist_ok=True)
    job = {
        "origin": {"kind": "http", **origin},
        "volume": {"path": str(data), "requestedBytes": mib * MIB, "overhead": 0.06},
        "scratch": {"path": str(directory), "limitBytes": spool_limit},
    }
    command = (*CDI_ASYNC, "worker", "import", "--termination-log", outcome := directory / "outcome")
    status, log = await run(*command, env={JOB_VARIABLE: json.dumps(job), "no_proxy": "127.0.0.1", **variables})
    return status, json.loads(outcome.read_text()), log


async def test_mounted_credentials_headers_and_authorities_are_used_and_not_logged(tmp_path):
    context, certificate = self_signed(tmp_path)
    async with serving(context) as server:
        origin = {
            "url": server.add("/disk", image := converted(tmp_path, DATA, "qcow2").read_bytes()),
            "secretDirectory": mounted(tmp_path / "login", {"accessKeyId": "me\n", "secretKey": "hidden\r\n"}),
            "headerDirectories": [mounted(tmp_path / "headers", {"token": "\ufeffX-Token: hidden\n"})],
            "authorityDirectories": [mounted(tmp_path / "ca", {"any-key": certificate.decode()})],
        }
        status, outcome, log = await work(tmp_path, origin)
    assert (status, outcome["result"], outcome["message"]) == (0, "complete", "Import Complete")
    digest = f"sha256:{hashlib.sha256(image).hexdigest()}"
    assert outcome["receipt"] == {"digest": digest, "format": "qcow2", "diskBytes": len(DATA)}
    assert (tmp_path / "data/disk.img").read_bytes() == DATA.ljust(3 * MIB, b"\0")
    headers = server.requests[0].headers
    assert (headers["Authorization"], headers["X-Token"]) == (
        f"Basic {base64.b64encode(b'me:hidden').decode()}",
        "hidden",
    )
    assert "hidden" not in log


async def test_the_systems_roots_are_trusted(tmp_path):
    async with serving(self_signed(tmp_path)[0]) as server:
        origin = {"url": server.add("/disk", DATA)}
        status, _, log = await work(tmp_path, origin, SSL_CERT_FILE=tmp_path / "certificate.pem")
    assert status == 0, log


NOT_FOUND = "Unable to connect to http data source: expected status code 200, got 404. Status: 404 Not Found. http"
FAILURES = {
    "text is no disk": (File(b"null"), {}, 4, (1, "retry", "Unable to process data: ")),
    "a status is tried again": (answer(404), {}, 4, (1, "retry", NOT_FOUND)),
    "a checksum is final": (
        File(DATA),
        {"checksum": "md5:" + "0" * 32},
        4,
        (0, "fatal", "checksum validation failed"),
    ),
    "a small volume is told the size": (
        File(DATA),
        {},
        1,
        (1, "retry", "at least 2Mi under storage, or 3Mi under pvc"),
    ),
}


@pytest.mark.parametrize(("handler", "origin", "mib", "expected"), FAILURES.values(), ids=FAILURES)
async def test_a_failure_is_an_outcome_and_leaves_no_disk(tmp_path, server, handler, origin, mib, expected):
    status, outcome, log = await work(tmp_path, {"url": server.add("/disk", handler), **origin}, mib=mib)
    assert (status, outcome["result"]) == expected[:2], log
    assert expected[2] in outcome["message"]
    assert not list((tmp_path / "data").iterdir())


async def test_a_registry_that_refuses_is_a_failed_pull(tmp_path, server):
    server.add("/v2/disk/manifests/1", answer(404))
    origin = Origin(kind="registry", url=f"docker://{server.host}/disk:1", insecure_registries=(server.host,))
    outcome = await importer.fetch(ImportJob(origin=origin, volume=Volume(path=str(tmp_path))))
    assert outcome.reason == "ImagePullFailed"
    assert outcome.message.startswith("failed to pull image: ")
    assert "HTTP 404" in outcome.message


async def test_an_image_that_is_served_as_a_web_page_is_imported_with_a_warning(tmp_path, server, caplog):
    origin = Origin(kind="http", url=server.add("/disk", File(DATA, headers={"Content-Type": "text/html"})))
    await importer.fetch(ImportJob(origin=origin, volume=Volume(path=str(tmp_path), requested_bytes=len(DATA))))
    assert (tmp_path / "disk.img").read_bytes() == DATA
    assert "Unexpected content type 'text/html'" in caplog.text


async def test_what_cannot_be_spooled_asks_for_scratch_of_its_own_size(tmp_path, server):
    image = converted(tmp_path, DATA, "vmdk").read_bytes()
    status, outcome, _ = await work(tmp_path, {"url": server.add("/disk", image)}, spool_limit=1000)
    assert (status, outcome["result"], outcome["scratchBytes"]) == (0, "needsScratch", len(image))


async def test_a_blank_disk_replaces_what_a_killed_run_left(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/disk.img").write_bytes(DATA)
    assert (await work(tmp_path, {"kind": "none"}))[0] == 0
    assert (tmp_path / "data/disk.img").read_bytes() == bytes(3 * MIB)


@pytest.mark.parametrize(
    ("kind", "wanted"),
    [("http", "accessKeyId"), ("s3", "accessKeyId"), ("gcs", "credentials.json"), ("registry", "dockerconfigjson")],
)
def test_a_secret_with_the_wrong_keys_is_told_the_right_ones(tmp_path, kind, wanted):
    with pytest.raises(SettingError, match=wanted):
        source_of(Origin(kind=kind, secret_directory=mounted(tmp_path, {"user": "me"})))


async def test_a_pulled_image_must_hold_one_disk_and_may_name_labels(tmp_path, server, monkeypatch):
    monkeypatch.setattr(importer, "SHARED_DIRECTORY", str(tmp_path))
    monkeypatch.setattr(importer, "NODE_PULL_ADDRESS", server.host)
    for inode, content in {"9-1": b"0123  vm disk\n", "9-2": DATA, "9-3": DATA}.items():
        server.add(f"/{inode}", content)
    (data := tmp_path / "data").mkdir()
    job = ImportJob(origin=Origin(kind="node"), volume=Volume(path=str(data), requested_bytes=len(DATA)))
    files = "9-1 /disk/SUMS\n9-2 /disk/vm disk\n9-2 /disk/link\n"
    environment = "PATH=/bin\nINSTANCETYPE_KUBEVIRT_IO_DEFAULT_PREFERENCE=a=b\n"
    mounted(tmp_path, {"ready": "", "files": files, "environment": environment})
    assert (await importer.fetch(job)).labels == {"instancetype.kubevirt.io/default-preference": "a=b"}
    assert (data / "disk.img").read_bytes() == DATA
    for listing, cause in ((f"{files}9-3 /disk/b\n", "more than one disk"), ("", "Failed to find VM disk")):
        (tmp_path / "files").write_text(listing)
        assert cause in (await importer.fetch(job)).message
