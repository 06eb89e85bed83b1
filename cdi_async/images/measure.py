"""Finds how large a local image's disk is."""

import os
from pathlib import Path

from cdi_async.images.chunks import CHUNK, SECTOR, Reader
from cdi_async.images.content import Wanted
from cdi_async.images.errors import SourceError
from cdi_async.images.formats import gpt, headers, raw, sniff
from cdi_async.images.formats.compression import decompressed
from cdi_async.images.formats.qcow2 import layout
from cdi_async.images.threads import ThreadPool, in_thread
from cdi_async.images.unwrapping import unwrapped

_LARGEST_DISK = 64 << 40


def _raw_size(reader: Reader, fd: int | None) -> int:
    promised = gpt.partitions_end(reader)
    if fd is not None:
        length = os.lseek(fd, 0, os.SEEK_END)
        last = os.pread(fd, SECTOR, max(0, length - SECTOR))
    else:
        last = b""
        for chunk in reader:
            last = (last + bytes(chunk[-SECTOR:]))[-SECTOR:]
        length = reader.position
    return raw.disk_size(length, last, promised)


def _disk_size(reader: Reader, fd: int | None) -> int:
    match name := sniff.format_of(reader):
        case "raw":
            return _raw_size(reader, fd)
        case "qcow2":
            return layout.parse_header(reader.peek(layout.HEAD_BYTES)).size
    return headers.stated_size(name, reader.peek(headers.HEAD_BYTES)) or headers.vhdx_size(reader)


def _measure(path: Path, archive: bool, verbatim: bool, member: str | None, threads: ThreadPool) -> int:
    with path.open("rb", buffering=0) as file:
        if verbatim:
            return file.seek(0, os.SEEK_END)
        try:
            whole = Reader(iter(lambda: file.read(CHUNK), b""))
            if archive:
                from cdi_async.images.formats import tar

                reader, _ = decompressed(whole, threads)
                sniff.require_tar(reader)
                return sum(4096 + entry.size for entry in tar.entries(reader))
            content = unwrapped(whole, Wanted(member=member, room=_LARGEST_DISK), threads)
            size = _disk_size(content.reader, file.fileno() if content.reader is whole else None)
            if content.member:
                content.reader.drain()
            return size
        finally:
            threads.shutdown()


async def virtual_size(path: Path, *, archive: bool = False, verbatim: bool = False, member: str | None = None) -> int:
    """The size of the raw disk in a local image, or about the room that an archive's files take.

    Most formats have it in a header. Compressed raw disks and archives are read to their end, so a second disk is
    refused here too. With `verbatim`, as on a target, it is the size of the file itself.
    """
    threads = ThreadPool()
    try:
        return await in_thread(lambda: _measure(path, archive, verbatim, member, threads), threads.stopped.set)
    except OSError as error:
        raise SourceError(f"Cannot read {path}: {error.strerror}.") from error
