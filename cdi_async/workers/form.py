"""Takes the file out of a multipart form as it streams past.

aiohttp's reader works only on the live connection, so it would lose an upload whose sender left after the last byte.
"""

from collections.abc import AsyncIterable, AsyncIterator
from email.parser import BytesHeaderParser

from cdi_async.errors import UserError

_HEADER_BYTES = 16 * 1024


class FormError(UserError):
    pass


class _Scanner:
    def __init__(self, chunks: AsyncIterable[bytes]) -> None:
        self._chunks = aiter(chunks)
        self._held = b"\r\n"  # So that the first boundary looks like the others.

    async def until(self, mark: bytes) -> AsyncIterator[bytes]:
        """Yield everything before `mark`, and skip `mark` itself."""
        while (found := self._held.find(mark)) < 0:
            ready, self._held = self._held[: -len(mark)], self._held[-len(mark) :]
            if ready:
                yield ready
            if (chunk := await anext(self._chunks, None)) is None:
                raise FormError("the form ends in the middle of a part")
            self._held += chunk
        ready, self._held = self._held[:found], self._held[found + len(mark) :]
        if ready:
            yield ready


async def file_part(content_type: str, chunks: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    """Read up to the part named `file`, and return its content."""
    parse = BytesHeaderParser().parsebytes
    boundary = parse(b"Content-Type: " + content_type.encode(errors="replace")).get_boundary()
    if not boundary:
        raise FormError("The body is not a multipart form. Send it like `curl -F file=@disk.img`.")
    scanner, delimiter = _Scanner(chunks), f"\r\n--{boundary}".encode(errors="replace")
    try:
        while True:
            async for _ in scanner.until(delimiter):
                pass
            headers = b""
            async for piece in scanner.until(b"\r\n\r\n"):
                if len(headers := headers + piece) > _HEADER_BYTES:
                    raise FormError("a part's headers are too long")
            if parse(headers.lstrip()).get_param("name", header="Content-Disposition") == "file":
                return scanner.until(delimiter)
    except FormError as error:
        raise FormError("The form has no part named `file`. Send it like `curl -F file=@disk.img`.") from error
