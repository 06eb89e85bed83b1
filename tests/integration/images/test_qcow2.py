"""The qcow2 reader, with qemu-img as its oracle."""

import contextlib
import random
import struct

import pytest

from cdi_async.images import (
    FileSource,
    FileTarget,
    InvalidImageError,
    SourceError,
    Spool,
    SpoolFullError,
    TooLargeError,
    import_image,
)
from cdi_async.images.formats.qcow2 import backlog, pending_extents
from cdi_async.images.remote import HttpSource
from tests.support.disks import KIB, MIB, as_qemu_reads, converted, disk, imported, stream, tool
from tests.support.image_server import QUICK, File, answer

LAYOUTS = [
    "cluster_size=512",
    "cluster_size=1024,compat=0.10",
    "cluster_size=4096,compression_type=zstd",
    "cluster_size=2048,refcount_bits=64",
    "cluster_size=16384,extended_l2=on",
    "cluster_size=65536,extended_l2=on,compression_type=zstd",
    "cluster_size=65536,lazy_refcounts=on",
    "cluster_size=2M",
]


@pytest.fixture
def no_spool(tmp_path):
    return Spool(tmp_path / "missing")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("flags", [(), ("-c",)], ids=["plain", "compressed"])
async def test_a_converted_image_needs_no_spool(tmp_path, out, no_spool, monkeypatch, layout, flags):
    data = disk(3 * MIB + 512)
    image = converted(tmp_path, data, "qcow2", *flags, "-o", layout).read_bytes()
    if layout != "cluster_size=2M":
        monkeypatch.setattr(backlog, "MEMORY_BYTES", 320 * KIB)
    assert await imported(image, out, spool=no_spool) == data


def rewritten(directory, seed):
    """An image with a history: writes in any order, compressed or not, zeroing, discards, snapshots and resizing."""
    rng, path = random.Random(seed), directory / "image"
    layout = LAYOUTS[seed % 7]
    cluster = int(layout.partition(",")[0].partition("=")[2])
    size = rng.randrange(1000, 6000) * 512
    (pattern := directory / "pattern").write_bytes(disk(64 * KIB, seed))
    if rng.random() < 0.5:
        converted(directory, disk(size, seed), "qcow2", *rng.choice([[], ["-c"]]), "-o", layout)
    else:
        tool(
            "qemu-img",
            "create",
            "-f",
            "qcow2",
            "-o",
            f"{layout},preallocation={rng.choice(['off', 'metadata'])}",
            path,
            size,
        )
    fills = [f"write -s {pattern}", f"write -P {rng.randrange(256)}"]
    for turn in range(3):
        commands = []
        for _ in range(20):
            start = rng.randrange(size // 512) * 512
            verb = rng.choice([*fills, "write -z", "write -z -u", "discard"])
            commands.append(f"{verb} {start} {min(size - start, rng.randrange(1, 200) * 512)}")
        # Compressed writes come last: qemu 7.2 packs them into a cluster even after it has freed it.
        spans = [f"{index * cluster} {cluster}" for index in rng.sample(range(size // cluster), 7)]
        commands += [f"discard {span}" for span in spans] + [f"{rng.choice(fills)} -c {span}" for span in spans]
        tool("qemu-io", "-t", "unsafe", "-d", "unmap", *(word for each in commands for word in ("-c", each)), path)
        if rng.random() < 0.5:
            tool("qemu-img", "snapshot", "-c", f"turn{turn}", path)
        elif turn == 0:
            tool("qemu-img", "resize", path, size := size * 3)
    return path


@pytest.mark.parametrize("seed", range(21))
async def test_a_rewritten_image_reads_as_qemu_reads_it(tmp_path, out, monkeypatch, seed):
    path = rewritten(tmp_path, seed)
    expected, image = as_qemu_reads(path), path.read_bytes()
    assert await imported(stream(image, 1000 + seed * 3001), out) == expected
    monkeypatch.setattr(backlog, "MEMORY_BYTES", 20 * KIB)
    assert await imported(FileSource(path), out) == expected
    assert await imported(image, out) == expected
    monkeypatch.setattr(pending_extents, "_MAX_EXTENTS", 20)
    assert await imported(image, out, threads=1) == expected


def handmade(clusters, mapping, cluster=64 * KIB):
    """A version 2 image whose tables come last. `mapping` gives each of the disk's clusters an index in `clusters`."""
    l2_at = (1 + len(clusters)) * cluster
    header = struct.pack(">4sIQIIQIIQ", b"QFI\xfb", 2, 0, 0, 16, len(mapping) * cluster, 0, 1, l2_at + cluster)
    l2 = b"".join(struct.pack(">Q", (1 + index) * cluster) for index in mapping)
    return b"".join(part.ljust(cluster, b"\0") for part in (header, *clusters, l2, struct.pack(">Q", l2_at)))


CLUSTERS = [random.Random(seed).randbytes(64 * KIB) for seed in range(300)]


async def test_late_tables_need_a_spool_or_ranges(tmp_path, out, server, no_spool):
    image, expected = handmade(CLUSTERS, range(299, -1, -1)), b"".join(reversed(CLUSTERS))
    with pytest.raises(SpoolFullError) as refusal:
        await imported(stream(image, length=len(image)), out, spool=Spool(tmp_path, MIB))
    assert refusal.value.wanted_bytes == len(image)

    url = server.add("/plain", File(image, ranges=False, length=False))
    assert await imported(HttpSource(url, network=QUICK), out, spool=Spool(tmp_path)) == expected

    url = server.add("/ranges", file := File(image, headers={}))
    assert await imported(HttpSource(url, network=QUICK), out, spool=no_spool) == expected
    assert file.sent < len(image) + 200 * KIB


@pytest.mark.parametrize("status", [403, 429, 503])
async def test_a_refused_side_request_does_not_end_the_import(tmp_path, out, server, monkeypatch, status):
    monkeypatch.setattr(backlog, "MEMORY_BYTES", 0)
    file = File(converted(tmp_path, data := disk(256 * KIB), "qcow2").read_bytes())
    url = server.add("/disk", lambda request: (answer(status) if file.sent else file)(request))
    assert await imported(HttpSource(url, network=QUICK), out) == data
    assert len(server.requests) == 2


async def test_a_table_fetched_by_range_must_be_the_one_that_the_checksum_covers(out, server):
    good, altered = File(handmade(CLUSTERS, [0, 299])), File(handmade(CLUSTERS, [1, 299]))
    url = server.add("/image", lambda request: (altered if "Range" in request.headers else good)(request))
    with pytest.raises(SourceError, match="changed while it was being read"):
        await imported(HttpSource(url, network=QUICK), out)


async def test_places_on_the_disk_may_share_a_cluster(tmp_path, out, monkeypatch):
    mapping = [0, 1, 2, 1, 2, 3, 0, 0]
    (path := tmp_path / "image").write_bytes(handmade(CLUSTERS[:4], mapping))
    monkeypatch.setattr(backlog, "MEMORY_BYTES", 0)
    for source in (FileSource(path), path.read_bytes()):
        assert await imported(source, out) == b"".join(CLUSTERS[index] for index in mapping)


@pytest.mark.parametrize("layout", [LAYOUTS[0], LAYOUTS[2], LAYOUTS[4]])
async def test_damaged_headers_and_tables_end_in_a_disk_or_a_refusal(tmp_path, out, layout):
    rng, refused = random.Random(layout), 0
    flags = [] if "extended" in layout else ["-c"]
    image = converted(tmp_path, disk(96 * KIB), "qcow2", *flags, "-o", layout).read_bytes()
    (l1,) = struct.unpack_from(">Q", image, 40)
    l2 = struct.unpack_from(">Q", image, l1)[0] & 0xFFFFFFFF
    places = [*range(4, 112), *range(l1, l1 + 24), *range(l2, l2 + 96)]
    for _ in range(200):
        damaged = bytearray(image)
        for place in rng.sample(places, rng.randrange(1, 4)):
            damaged[place] = rng.choice([0, 1, 0x40, 0xFF, rng.randrange(256), damaged[place] ^ 1 << rng.randrange(8)])
        with contextlib.suppress(FileNotFoundError):
            (out / "disk").unlink()
        try:
            result = await import_image(stream(bytes(damaged)), FileTarget(out / "disk", max_size=64 * MIB))
        except (InvalidImageError, TooLargeError):
            refused += 1
            assert not list(out.iterdir())
        else:
            assert (out / "disk").stat().st_size == result.size
    assert 50 < refused < 200
