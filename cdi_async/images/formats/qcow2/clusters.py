"""Decodes a batch of compressed clusters. Batches share nothing, so several threads can each take one."""

from collections.abc import Callable

import msgspec

from cdi_async.images.errors import TruncatedError
from cdi_async.images.formats.qcow2.layout import WHAT, Extent, Header, damaged

Piece = tuple[int, bytes]


class Decoded(msgspec.Struct, frozen=True):
    writes: list[Piece]  # By offset on the disk.
    unused: list[Piece]  # By offset in the file: bytes after a cluster's true end, which may be another's start.


def _decoder(header: Header) -> Callable[[memoryview, int], tuple[bytes, int]]:
    if header.zstd:
        from cdi_async.images.formats.zstd import ClusterDecoder

        return ClusterDecoder()
    from isal import igzip_lib

    from cdi_async.images.formats.gzip import IsalError

    def inflate(data: memoryview, size: int) -> tuple[bytes, int]:
        decoder = igzip_lib.IgzipDecompressor()
        try:
            output = decoder.decompress(data, size + 1)  # The spare byte lets it reach the stream's end.
        except IsalError:
            return b"", 0
        return output[:size], len(data) - len(decoder.unused_data) if decoder.eof else 0

    return inflate


def decode(header: Header, batch: list[Extent], data: bytes, end: int) -> Decoded:
    """Decompress a batch. `data` holds the file's bytes from its first cluster on; those before `end` are its own."""
    decoder, view, base = _decoder(header), memoryview(data), batch[0][0]
    runs: list[tuple[int, list[bytes]]] = []
    unused: list[Piece] = []
    following = -1
    for (host, guest, length, _), limit in zip(batch, [*(extent[0] for extent in batch[1:]), end], strict=True):
        packed = view[host - base : host - base + length]
        output, used = decoder(packed, header.cluster)
        if len(output) != header.cluster:
            raise TruncatedError(WHAT) if len(packed) < length else damaged(f"the cluster at {host} does not decode")
        if guest != following:
            runs.append((guest, []))
        runs[-1][1].append(output[: header.size - guest])
        following = guest + header.cluster
        if rest := data[host + used - base : limit - base]:
            unused.append((host + used, rest))
    return Decoded([(guest, b"".join(outputs)) for guest, outputs in runs], unused)
