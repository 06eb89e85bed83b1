"""The digest and the count of bytes that an import reports."""

import gzip
import hashlib

import pytest

from cdi_async.images import FileSource, FileTarget, import_image
from cdi_async.images.formats.qcow2 import backlog
from cdi_async.images.remote import HttpSource
from tests.support.disks import KIB, MIB, converted, disk, stream
from tests.support.image_server import QUICK, File

DATA = disk(256 * KIB)


def checksum(data, algorithm="sha256"):
    return f"{algorithm}:{hashlib.new(algorithm, data).hexdigest()}"


async def receipt(source, out, **options):
    result = await import_image(source, FileTarget(out / "disk", "replace"), **options)
    return result.digest, result.received_bytes


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("driver", ["raw", "qcow2", "vmdk"])
async def test_the_digest_covers_bytes_that_no_converter_reads(tmp_path, out, driver, threads):
    path = converted(tmp_path, DATA, driver)
    with path.open("r+b") as file:
        file.seek(9 * MIB)
        file.write(b"end".rjust(512))
    image = path.read_bytes()
    packed = gzip.compress(image, 1) + b"# not signed\n"
    assert await receipt(FileSource(path), out, threads=threads) == (checksum(image), len(image))
    assert await receipt(stream(packed, step=100), out, threads=threads) == (checksum(packed), len(packed))


async def test_a_download_that_resumes_or_starts_over_has_its_last_files_digest(out, server):
    resumed = File(DATA, faults=[("cut", 1000), ("cut", 70_000)])
    assert await receipt(HttpSource(server.add("/a", resumed), network=QUICK), out) == (checksum(DATA), len(DATA))
    changed = File(disk(256 * KIB, seed=1), faults=[("cut", 5000)])
    changed.after_fault = lambda: vars(changed).update(body=DATA, headers={"ETag": '"two"'})
    source = HttpSource(server.add("/b", changed), network=QUICK)
    assert await receipt(source, out) == (checksum(DATA), 5000 + len(DATA))


async def test_side_reads_are_counted_but_not_hashed(tmp_path, out, server, monkeypatch):
    monkeypatch.setattr(backlog, "MEMORY_BYTES", 0)
    file = File(converted(tmp_path, DATA, "qcow2").read_bytes())
    assert await receipt(HttpSource(server.add("/a", file), network=QUICK), out) == (checksum(file.body), file.sent)
    assert file.sent > len(file.body)


async def test_an_encoded_files_digest_is_as_sent_unless_a_checksum_names_the_other(out, server):
    file = File(gzip.compress(DATA, 1), {"Content-Encoding": "gzip"})
    source = HttpSource(server.add("/a", file), network=QUICK)
    for given, hashed in ((None, file.body), (checksum(DATA, "md5"), file.body), (checksum(DATA), DATA)):
        assert await receipt(source, out, checksum=given) == (checksum(hashed), len(file.body))


@pytest.mark.parametrize(
    ("options", "algorithms", "digest"),
    [
        ({"checksum": checksum(DATA).upper()}, ["sha256"], checksum(DATA)),
        ({"checksum": checksum(DATA, "md5")}, ["md5", "sha256"], checksum(DATA)),
        ({"digest": False}, [], ""),
    ],
)
async def test_nothing_is_hashed_twice_or_for_nobody(out, monkeypatch, options, algorithms, digest):
    started, new = [], hashlib.new
    monkeypatch.setattr(hashlib, "new", lambda name, **flags: started.append(name) or new(name, **flags))
    assert (await receipt(stream(DATA), out, **options))[0] == digest
    assert sorted(started) == algorithms
