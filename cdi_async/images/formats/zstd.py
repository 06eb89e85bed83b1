"""Decodes Zstandard frames. The library cannot bound its output, so it is fed a few blocks at a time."""

from collections.abc import Iterator

import zstandard

from cdi_async.images.chunks import CHUNK, Chunk, Reader
from cdi_async.images.formats.decoding import MAX_WINDOW, damaged, window_too_large

_WHAT = "zstd stream"
_MAX_HEADER = 18
_BLOCKS_PER_CHUNK = CHUNK // zstandard.BLOCKSIZE_MAX
_RUN_LENGTH_BLOCK = 1
_CHECKSUM_FLAG = 4


def _block(header: Chunk) -> tuple[int, bool]:
    """A block's length with its three-byte header, and whether it is its frame's last."""
    fields = int.from_bytes(header, "little")
    return 3 + (1 if fields >> 1 & 3 == _RUN_LENGTH_BLOCK else fields >> 3), bool(fields & 1)


def frame(reader: Reader) -> Iterator[Chunk]:
    head = reader.peek(_MAX_HEADER).ljust(_MAX_HEADER, b"\0")
    if not head.startswith(zstandard.FRAME_HEADER):
        reader.skip(8 + int.from_bytes(head[4:8], "little"), _WHAT)
        return
    decoder = zstandard.ZstdDecompressor(max_window_size=MAX_WINDOW).decompressobj(write_size=CHUNK + 1)
    try:
        batch: list[Chunk] = [reader.read(zstandard.frame_header_size(head), _WHAT)]
        last = False
        while not last:
            for _ in range(_BLOCKS_PER_CHUNK):
                length, last = _block(reader.peek(3))
                batch += reader.pieces(length, _WHAT)
                if last:
                    batch += reader.pieces(4 if head[4] & _CHECKSUM_FLAG else 0, _WHAT)
                    break
            yield decoder.decompress(b"".join(batch))
            batch = []
    except zstandard.ZstdError as error:
        raise (window_too_large("zstd") if "too much memory" in str(error) else damaged("zstd", error)) from error
    if not decoder.eof:
        raise damaged("zstd", "a frame does not end")


class ClusterDecoder:
    """Decodes qcow2 clusters, in one thread."""

    def __init__(self) -> None:
        self._context = zstandard.ZstdDecompressor(max_window_size=MAX_WINDOW)

    def __call__(self, data: memoryview, size: int) -> tuple[bytes, int]:
        """Up to `size` decoded bytes, and the length of the first frame in `data`. Empty if it is damaged."""
        try:
            output = self._context.stream_reader(data, read_across_frames=True).read(size)
            used, last = zstandard.frame_header_size(data), False
        except zstandard.ZstdError:
            return b"", 0
        while not last and used < len(data):
            length, last = _block(data[used : used + 3])
            used += length
        return output, min(used, len(data))
