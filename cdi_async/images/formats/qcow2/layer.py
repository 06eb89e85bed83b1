"""Reads one layer of a qcow2 chain by random access: its tables, then only the clusters that they name."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from functools import partial
from pathlib import PurePosixPath

import anyio

from cdi_async.images.chunks import MIB
from cdi_async.images.errors import DeltaError, TruncatedError
from cdi_async.images.formats.qcow2 import clusters, layout
from cdi_async.images.ranges import Extent, Extents, Ranges, Read

MAGIC = b"QFI\xfb"

_READ_BYTES = 4 * MIB
_SORTED_AT_ONCE = 1 << 16

ReadAt = Callable[[int, int], Awaitable[bytes]]


def _cut(mapped: Iterable[layout.Extent]) -> Iterator[layout.Extent]:
    for host, guest, length, compressed in mapped:
        for skip in range(0, length, _READ_BYTES):
            yield host + skip, guest + skip, min(_READ_BYTES, length - skip), compressed


class _Layer:
    def __init__(self, header: layout.Header, read_at: ReadAt, length: int) -> None:
        self._header, self._read_at, self._length = header, read_at, length

    async def _read(self, offset: int, size: int) -> bytes:
        if offset + size > self._length:
            raise TruncatedError(layout.WHAT)
        return await self._read_at(offset, size)

    async def reads(self) -> AsyncIterator[Read]:
        header = self._header
        mapped: list[layout.Extent] = []
        for offset, index in layout.l2_tables(header, await self._read(header.l1_offset, header.l1_bytes), 0):
            table = await self._read(offset, header.cluster)
            yield Ranges(layout.zeroed(header, table, index)).as_zeros
            mapped += _cut(layout.extents(header, table, index))
            if len(mapped) >= _SORTED_AT_ONCE:
                for read in self._reads_of(mapped):
                    yield read
                mapped = []
        for read in self._reads_of(mapped):
            yield read

    def _reads_of(self, mapped: list[layout.Extent]) -> Iterator[Read]:
        """One read for clusters that lie together in the file, however the guest has scattered them on the disk."""
        batch: list[layout.Extent] = []
        end = disk_bytes = 0
        for extent in sorted(mapped):
            host, _, length, compressed = extent
            size = self._header.cluster if compressed else length
            if batch and (host > end or compressed != batch[0][3] or disk_bytes + size > _READ_BYTES):
                yield partial(self._fetch, batch, end)
                batch, end, disk_bytes = [], 0, 0
            batch.append(extent)
            end, disk_bytes = max(end, host + length), disk_bytes + size
        if batch:
            yield partial(self._fetch, batch, end)

    async def _fetch(self, batch: list[layout.Extent], end: int) -> Iterable[Extent]:
        start, _, _, compressed = batch[0]
        if not compressed:
            view = memoryview(await self._read(start, end - start))
            return [(guest, view[host - start : host - start + length]) for host, guest, length, _ in batch]
        data = await self._read(start, max(1, min(end, self._length) - start))  # The last may end with the file.
        return (await anyio.to_thread.run_sync(clusters.decode, self._header, batch, data, end)).writes


async def open_layer(read_at: ReadAt, length: int, *, parent: str = "") -> Extents:
    """A qcow2 file of `length` bytes: a whole disk, or a delta whose backing file must have the base name `parent`."""
    head = await read_at(0, min(length, layout.HEAD_BYTES))
    if not head.startswith(MAGIC):
        raise DeltaError(f"The snapshot is no qcow2 layer, so it is no delta from {parent!r}. Check the checkpoints.")
    header = layout.parse_header(head, is_delta=bool(parent))
    if (found := PurePosixPath(header.backing_file).name) != parent:
        raise DeltaError(
            f"The snapshot holds the changes since {found[:100] or 'an empty disk'!r}, not since {parent!r}. "
            "List every snapshot as a checkpoint, in order."
        )
    reads = _Layer(header, read_at, length).reads()
    return Extents(size=header.size, reads=reads, expected_bytes=length, is_delta=bool(parent), format="qcow2")
