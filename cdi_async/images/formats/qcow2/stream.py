"""Converts a qcow2 file in one pass, from front to back.

Each table adds pending extents, which are written as their data arrives. While a table is still to come, unmapped
bytes are kept in a backlog, in case it maps them. If the backlog would outgrow memory and the source can be
read out of order, the missing tables are fetched instead, and compared with the stream when it reaches them.
"""

import hashlib
import heapq
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack

from cdi_async.images.chunks import CHUNK, KIB, MIB, SECTOR, Chunk
from cdi_async.images.errors import InvalidImageError, RestartError, TruncatedError
from cdi_async.images.formats.job import Job
from cdi_async.images.formats.qcow2 import clusters, layout
from cdi_async.images.formats.qcow2.backlog import Backlog
from cdi_async.images.formats.qcow2.layout import WHAT, Extent, Header, damaged
from cdi_async.images.formats.qcow2.pending_extents import PendingExtents
from cdi_async.images.spool import open_spool

MAX_TABLES = 1 << 18  # 128 TiB of data with the usual clusters; 8 GiB with the smallest.
_L1_PART = 256 * KIB
_INDEX_BITS = 24
_L1_FLAG = 1 << 23  # An L1 table has fewer entries than this.
_BATCH_BYTES = MIB  # Of the disk.
_DECODING_BYTES = 8 * MIB
_BATCH_CLUSTERS = 256


def _overlap_error() -> InvalidImageError:
    return damaged("two of its parts lie in the same place")


class _Converter:
    def __init__(self, job: Job, header: Header, backlog: Backlog) -> None:
        self._job, self._reader, self._header, self._backlog = job, job.reader, header, backlog
        self._read_at = job.read_at
        self._pending = PendingExtents()
        # The tables ahead, each as one number to save memory: its offset, then its index. L1 comes in parts.
        self._tables = [
            header.l1_offset + start << _INDEX_BITS | _L1_FLAG | start // 8
            for start in range(0, header.l1_bytes, _L1_PART)
        ]
        self._table_count = 0
        self._fetched: dict[int, bytes] = {}  # The digests of tables that were read out of order.
        self._postponed: deque[int] = deque()  # Tables that arrived while the pending extents were full.
        self._pool = job.threads.pool(job.threads.size)
        self._decoding: deque[tuple[Future[clusters.Decoded], bool]] = deque()

    def run(self) -> None:
        while self._tables or self._postponed or self._pending.next_offset is not None:
            self._job.threads.check()
            table = self._tables[0] >> _INDEX_BITS if self._tables else None
            offset = min((each for each in (table, self._pending.next_offset) if each is not None), default=None)
            if self._postponed and not self._pending.is_full:
                self._add_table_from_backlog(self._postponed.popleft())
            elif offset is None or offset < self._reader.position:
                raise _overlap_error()
            elif offset > self._reader.position:
                self._skip_unmapped(offset)
            elif offset == table:
                self._take_table()
            elif self._pending.peek()[3]:
                self._take_compressed(table)
            else:
                self._take_plain()
        self._flush()

    @property
    def _awaits_tables(self) -> bool:
        return len(self._tables) > len(self._fetched) or bool(self._postponed)

    def _table_size(self, key: int) -> int:
        if key & _L1_FLAG:
            return min(_L1_PART, self._header.l1_bytes - key % _L1_FLAG * 8)
        return self._header.cluster

    def _require_in_file(self, end: int) -> None:
        if self._reader.length is not None and end > self._reader.length:
            raise TruncatedError(WHAT)

    def _skip_unmapped(self, end: int) -> None:
        """Advance towards `end` through unmapped bytes. This may add pending extents."""
        reader = self._reader
        if not self._awaits_tables:
            reader.skip(end - reader.position, WHAT)
            return
        self._flush()
        size = min(end - reader.position, CHUNK)
        if self._read_at and not self._backlog.fits_in_memory(size + CHUNK):
            self._fetch_tables(self._read_at)
            self._read_at = None
        else:
            self._backlog.add(reader.position, reader.read(size, WHAT))

    def _fetch_tables(self, read_at: Callable[[int, int], bytes | None]) -> None:
        while missing := sorted(key for key in self._tables if key not in self._fetched):
            for key in missing:
                if self._pending.is_full or (data := read_at(key >> _INDEX_BITS, self._table_size(key))) is None:
                    return
                if len(data) < self._table_size(key):
                    raise TruncatedError(WHAT)
                self._fetched[key] = hashlib.sha256(data).digest()
                self._add_table(key, data)

    def _take_table(self) -> None:
        key = heapq.heappop(self._tables)
        data = self._reader.read(self._table_size(key), WHAT)
        if digest := self._fetched.pop(key, None):
            if digest != hashlib.sha256(data).digest():
                raise RestartError("The image changed while it was being read. Try again once it is at rest.")
        elif self._pending.is_full and not key & _L1_FLAG:
            self._flush()
            self._backlog.add(key >> _INDEX_BITS, data)
            self._postponed.append(key)
        else:
            self._add_table(key, data)

    def _add_table(self, key: int, data: Chunk) -> None:
        if not key & _L1_FLAG:
            self._pending.add(self._still_ahead(layout.extents(self._header, data, key % _L1_FLAG)))
            return
        for offset, index in layout.l2_tables(self._header, data, key % _L1_FLAG):
            self._table_count += 1
            if self._table_count > MAX_TABLES:
                raise InvalidImageError("The qcow2 image has too many tables. Convert it with a larger cluster size.")
            self._require_in_file(offset + self._header.cluster)
            if offset >= self._reader.position:
                heapq.heappush(self._tables, offset << _INDEX_BITS | index)
            elif self._pending.is_full:
                self._postponed.append(offset << _INDEX_BITS | index)
            else:
                self._add_table_from_backlog(offset << _INDEX_BITS | index)

    def _add_table_from_backlog(self, key: int) -> None:
        self._add_table(key, self._read_back(key >> _INDEX_BITS, self._header.cluster, exactly=True))

    def _read_back(self, offset: int, size: int, *, exactly: bool) -> bytes:
        """Read bytes that start in the backlog, and may continue in the reader."""
        self._flush()
        data = self._backlog.read(offset, size)
        if offset + len(data) == self._reader.position:
            data += self._reader.peek(size - len(data))
        elif not data or (exactly and len(data) < size):
            raise _overlap_error()
        if exactly and len(data) < size:
            raise TruncatedError(WHAT)
        return data

    def _still_ahead(self, extents: Iterable[Extent]) -> Iterator[Extent]:
        """Write the extents whose data has already arrived, and yield the rest."""
        position = self._reader.position
        for extent in extents:
            host, guest, length, compressed = extent
            self._require_in_file(host + (1 if compressed else length))
            if host >= position:
                yield extent
            elif compressed:
                data = self._read_back(host, length, exactly=False)
                self._write(clusters.decode(self._header, [extent], data, host).writes)
            else:
                behind = min(length, position - host)
                for done in range(0, behind, CHUNK):
                    self._write([(guest + done, self._read_back(host + done, min(CHUNK, behind - done), exactly=True))])
                if behind < length:
                    yield position, guest + behind, length - behind, False

    def _take_plain(self) -> None:
        host, guest, length, _ = self._pending.pop()
        if self._pending.next_offset is None or self._pending.next_offset >= host + length:
            for piece in self._reader.pieces(length, WHAT):
                self._job.disk.write(guest, piece)
                guest += len(piece)
            return
        # Another extent shares some of these bytes, so they stay in the reader for it.
        step = min(length, CHUNK)
        data = self._reader.peek(step)
        if len(data) < step:
            raise TruncatedError(WHAT)
        self._job.disk.write(guest, data)
        self._reader.skip(min(step, self._pending.next_offset - host))
        if step < length:
            self._pending.add([(host + step, guest + step, length - step, False)])

    def _take_compressed(self, table: int | None) -> None:
        pending, reader = self._pending, self._reader
        most = min(_BATCH_CLUSTERS, max(1, _BATCH_BYTES // self._header.cluster))
        batch = [pending.pop()]
        start, end = batch[0][0], batch[0][0] + batch[0][2]
        while len(batch) < most and (offset := pending.next_offset) is not None and offset <= end:
            if not pending.peek()[3] or (table is not None and offset >= table):
                break
            batch.append(pending.pop())
            end = max(end, offset + batch[-1][2])
        data = reader.peek(end - start)
        end = min(each for each in (start + len(data), pending.next_offset, table) if each is not None)
        reader.skip(end - start)
        self._decoding.append((self._pool.submit(clusters.decode, self._header, batch, data, end), self._awaits_tables))
        self._flush(leave=min(2 * self._job.threads.size, _DECODING_BYTES // max(_BATCH_BYTES, self._header.cluster)))

    def _flush(self, leave: int = 0) -> None:
        """Write all but `leave` of the batches being decoded. The backlog may be used only when none is left."""
        while len(self._decoding) > leave:
            future, keep_unused = self._decoding.popleft()
            decoded = future.result()
            self._write(decoded.writes)
            for offset, data in decoded.unused if keep_unused else ():
                self._backlog.add(offset, data)

    def _write(self, pieces: Iterable[clusters.Piece]) -> None:
        for guest, data in pieces:
            self._job.disk.write(guest, data)


def convert(job: Job) -> int:
    reader = job.reader
    head = reader.peek(layout.HEAD_BYTES)
    header = layout.parse_header(head)
    job.disk.require(header.size)
    reader.skip(SECTOR, WHAT)
    with ExitStack() as cleanup:
        backlog = Backlog(lambda: cleanup.enter_context(open_spool(job.spool, reader.length)))
        _Converter(job, header, backlog).run()
    reader.drain()
    if reader.position < layout.least_length(head):
        raise TruncatedError(WHAT)
    job.received()
    return header.size
