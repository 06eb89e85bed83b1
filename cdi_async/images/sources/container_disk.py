"""Tells which of the files under a containerDisk's /disk is the disk."""

from collections.abc import Mapping
from enum import IntEnum

import anyio

from cdi_async.images.chunks import MIB, SECTOR, Reader
from cdi_async.images.errors import InvalidImageError
from cdi_async.images.formats import sniff, text
from cdi_async.images.formats.compression import HEAD_BYTES, decompressed
from cdi_async.images.formats.signatures import DISK_KINDS
from cdi_async.images.sources.base import ImageSource
from cdi_async.images.threads import ThreadPool

MAX_FILES = 1000
NO_DISK = "Failed to find VM disk image file in the container image."


class Likeness(IntEnum):
    """How much a file looks like a disk."""

    TEXT = 0
    BINARY = 1
    DISK = 2


def likeness(head: bytes) -> Likeness:
    """Classify a file by its first HEAD_BYTES."""
    try:
        content, _ = decompressed(Reader([head]), ThreadPool(1))
        if sniff.converted_format_of(content):
            return Likeness.DISK
        if signature := sniff.signature_of(content):
            return Likeness.DISK if signature.kind in DISK_KINDS else Likeness.BINARY
        if text.is_text(content):
            return Likeness.TEXT
        # A detached signature, say, is small and does not come in sectors.
        return Likeness.BINARY if len(content.peek(MIB)) % SECTOR else Likeness.DISK
    except InvalidImageError:
        return Likeness.DISK  # Importing it will tell what is wrong with it.


def too_many_files() -> InvalidImageError:
    return InvalidImageError("The container image has too many entries under /disk. It needs one file.")


def choose(files: Mapping[str, Likeness]) -> str:
    """The one file that looks most like a disk. It may yet be refused when it is imported."""
    best = max(files.values())
    first, *others = paths = sorted(path for path, each in files.items() if each == best)
    if not others:
        return first
    listed = ", ".join(repr(path[:100]) for path in paths[:5])
    if best is Likeness.DISK:
        raise InvalidImageError(f"The container image has more than one disk: {listed}. Build it with only one.")
    raise InvalidImageError(f"{NO_DISK} None of these is a disk: {listed}. Put the disk itself under /disk/.")


async def _head(source: ImageSource) -> bytes:
    head = bytearray()
    async with source.open() as (stream,):
        async for chunk in stream.chunks:
            head += chunk
            if len(head) >= HEAD_BYTES:
                break
    return bytes(head[:HEAD_BYTES])


async def disk_among(files: Mapping[str, ImageSource]) -> ImageSource:
    """Pick the disk among one or more files that can each be opened, as in an image that the node has pulled."""
    if len(files) > MAX_FILES:
        raise too_many_files()
    looks = {path: await anyio.to_thread.run_sync(likeness, await _head(source)) for path, source in files.items()}
    return files[choose(looks)]
