import bz2
import gzip
import io
import lzma
import random
import struct
import zlib

import pytest
import zstandard

from cdi_async.images import InvalidImageError
from cdi_async.images.chunks import Reader
from cdi_async.images.formats import xz
from cdi_async.images.formats.compression import decompressed
from cdi_async.images.threads import ThreadPool
from tests.support.disks import KIB, MIB, disk, tool


def named_gzip(data):
    with gzip.GzipFile("n" * 2000, "wb", 1, buffer := io.BytesIO()) as file:
        file.write(data)
    return buffer.getvalue()


PACKERS = {
    "gzip": lambda data: gzip.compress(data, 1),
    "gzip with a name": named_gzip,
    "bzip2": lambda data: bz2.compress(data, 1),
    "xz": lambda data: lzma.compress(data, preset=0),
    "xz in blocks": lambda data: tool("xz", "-0", "-T2", f"--block-size={len(data) // 5 + 1}", stdin=data),
    "zstd": zstandard.ZstdCompressor(write_checksum=True).compress,
}
each_packer = pytest.mark.parametrize("pack", PACKERS.values(), ids=PACKERS)


def chunks_of(packed, step=70_001, threads=2):
    threads = ThreadPool(threads)
    try:
        yield from decompressed(Reader(packed[at : at + step] for at in range(0, len(packed), step)), threads)[0]
    finally:
        threads.shutdown()


def unpack(packed, **options):
    return b"".join(chunks_of(packed, **options))


@each_packer
@pytest.mark.parametrize("threads", [1, 2])
def test_every_member_is_read(pack, threads):
    first, second = disk(MIB + 5), disk(100 * KIB, seed=1)
    assert unpack(pack(first) + pack(b"") + bytes(8) + pack(second) + bytes(5000), threads=threads) == first + second


@each_packer
@pytest.mark.parametrize("step", [1, 2, 7])
def test_input_may_come_a_few_bytes_at_a_time(pack, step):
    data = disk(2000)
    assert unpack(pack(data) * 2, step=step, threads=1) == data * 2


@each_packer
def test_a_stream_cut_anywhere_is_refused(pack):
    packed = pack(disk(600))
    for end in {*range(10, 40), *range(10, len(packed), 11), *range(len(packed) - 60, len(packed))}:
        with pytest.raises(InvalidImageError, match="truncated"):
            unpack(packed[:end])
    for end in (1, 3, 12):
        with pytest.raises(InvalidImageError):
            unpack(packed + packed[:end])


@each_packer
def test_a_trailer_is_ignored_unless_it_may_be_more_of_the_disk(pack):
    packed = pack(b"disk")
    for trailer in (b"\n", b"# not signed\n", bytes(100) + b"FWx0" + b"?" * 60_000):
        assert unpack(packed + trailer) == b"disk"
    another = (lzma if packed.startswith(b"\x1f") else gzip).compress(b"more")
    for more in (b"?" + packed[1:], b"lost" + packed, another, b"?" * 70_000):
        with pytest.raises(InvalidImageError, match="damaged"):
            unpack(packed + more)


@each_packer
def test_a_flipped_bit_never_gives_other_bytes(pack):
    data, rng, refused = disk(3000), random.Random(1), 0
    packed = pack(data)
    for _ in range(100):
        damaged = bytearray(packed)
        damaged[rng.randrange(10, len(packed))] ^= 1 << rng.randrange(8)
        try:
            assert unpack(bytes(damaged)) == data
        except InvalidImageError:
            refused += 1
    assert refused > 10


@each_packer
def test_output_comes_in_small_chunks_whatever_the_ratio(pack):
    sizes = [len(chunk) for chunk in chunks_of(pack(bytes(12 * MIB)))]
    assert (sum(sizes), max(sizes) <= MIB) == (12 * MIB, True)


def test_an_xz_stream_that_lost_a_block_is_refused():
    packed = tool("xz", "-0", "-T2", "--block-size=4096", stdin=b"a" * 8192)
    second = packed.index(packed[12:20], 13)
    with pytest.raises(InvalidImageError, match="index"):
        unpack(packed[:12] + packed[second:])


@pytest.mark.parametrize("check", ["none", "crc32", "sha256"])
def test_xz_blocks_need_not_state_their_sizes(check):
    data = disk(600 * KIB)
    reader = Reader([tool("xz", "-0", "-T1", "--block-size=250KiB", f"--check={check}", stdin=data)])
    assert b"".join(xz._decode_in_parallel(reader, ThreadPool(2))) == data


def test_skippable_zstd_frames_are_skipped():
    skippable = struct.pack("<II", 0x184D2A50, 3) + b"abc"
    assert unpack(skippable + zstandard.compress(b"disk") + skippable) == b"disk"


def xz_with_window(bits):
    packed = bytearray(lzma.compress(b"disk", preset=0))
    packed[16] = (bits - 12) * 2
    packed[20:24] = struct.pack("<I", zlib.crc32(packed[12:20]))
    return bytes(packed)


def test_the_window_admits_the_usual_extremes_and_no_more():
    assert unpack(xz_with_window(26)) == unpack(tool("zstd", "--long", stdin=b"disk")) == b"disk"
    for packed in (xz_with_window(28), tool("zstd", "--long=28", stdin=b"disk")):
        with pytest.raises(InvalidImageError, match="window of more than 128 MiB"):
            unpack(packed)


def test_compression_may_be_nested_once():
    twice = gzip.compress(lzma.compress(b"disk", preset=0))
    assert unpack(twice) == b"disk"
    with pytest.raises(InvalidImageError, match="times over"):
        unpack(gzip.compress(twice))
