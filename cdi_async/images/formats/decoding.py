"""What the decompressors share: limits on window and output size, and error messages."""

from collections.abc import Iterator
from typing import Protocol

from cdi_async.images.chunks import CHUNK, KIB, MIB, Chunk, Reader
from cdi_async.images.errors import InvalidImageError, TruncatedError

MAX_WINDOW = 128 * MIB  # That of `zstd --long`; `xz -9` has 64 MiB.
_INPUT_BYTES = 256 * KIB


class Decompressor(Protocol):
    @property
    def eof(self) -> bool: ...
    @property
    def needs_input(self) -> bool: ...
    @property
    def unused_data(self) -> bytes: ...
    def decompress(self, data: Chunk, max_length: int, /) -> bytes: ...


def damaged(name: str, cause: object) -> InvalidImageError:
    return InvalidImageError(f"The {name} stream is damaged ({cause}). Get a good copy of the image.")


def window_too_large(name: str) -> InvalidImageError:
    return InvalidImageError(
        f"The {name} stream needs a window of more than {MAX_WINDOW // MIB} MiB. Compress it with a smaller one."
    )


def decode(reader: Reader, name: str, decoder: Decompressor, failure: type[Exception]) -> Iterator[Chunk]:
    """Decompress one member, and leave the reader just past it."""
    while not decoder.eof:
        starved = decoder.needs_input
        data = reader.read_some(_INPUT_BYTES) if starved else b""
        try:
            output = decoder.decompress(data, CHUNK)
        except failure as error:
            raise (window_too_large(name) if "limit" in str(error) else damaged(name, error)) from error
        if starved and not (data or output or decoder.eof):
            raise TruncatedError(f"{name} stream")
        yield output
    reader.unread(decoder.unused_data)
