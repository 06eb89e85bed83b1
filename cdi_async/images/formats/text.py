"""Tells text from binary data, and quotes it safely."""

import codecs
import re
from collections.abc import Iterable

from cdi_async.images.chunks import KIB, MIB, SECTOR, Reader

LOOK_AHEAD = MIB  # A disk may start with a label, but not with this much text.

_BYTE_ORDER_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}
_CONTROL = re.compile(r"[\0-\x06\x0e-\x19\x1c-\x1f]")
_UNDECODED = "\ufffd"
_QUOTED_CHARACTERS = 100
_LIKELY_SECRET = re.compile(
    r"""(?:token|passw|secret|key|auth|sig|cookie|credential|session)[\w-]{0,20}["']? ?[:=>] ?["']?(?P<value>[^"<&]+)"""
    r"|://(?P<login>[^/ ]+)@|[?&][\w-]+=(?P<parameter>[^&\"'< ]+)|[\w+=%-]{8}(?P<rest_of_token>[\w+=%-]{16,})",
    re.IGNORECASE | re.ASCII,
)


def decoded(data: bytes) -> str:
    """Decode text in whichever encoding fits. Empty if none does."""
    for encoding, marks in _BYTE_ORDER_MARKS.items():
        if data.startswith(marks):
            text = data.decode(encoding, "replace")
            return "" if _UNDECODED in text[:-1] else text
    if 0 in data.rstrip(b"\0"):  # Without a mark, UTF-16 shows only by being mostly ASCII.
        texts = (data.decode(encoding, "replace") for encoding in ("utf-16-le", "utf-16-be"))
        return next((text for text in texts if len(text.encode("ascii", "ignore")) > 0.7 * len(text)), "")
    text = data.decode("utf-8-sig", "replace")
    return text if text.count(_UNDECODED) < 0.3 * len(text) else ""  # Some may be Latin-1 or the like.


def leading(reader: Reader) -> str:
    """The first few KiB, if they are text that is at most padded with zeros. Else empty."""
    text = decoded(reader.peek(4 * KIB)).rstrip("\0")
    return "" if _CONTROL.search(text) else text


def is_text(reader: Reader) -> bool:
    """Whether the content is text. One repeated character is not, and nor is a label followed by zeros."""
    if not leading(reader):
        return False
    data = reader.peek(LOOK_AHEAD)
    text = decoded(data).rstrip("\0") if len(data) % SECTOR else decoded(data)
    is_filling = not text.strip(text[:1]) and (len(data) >= SECTOR or not text.isspace())
    return not is_filling and not _CONTROL.search(text)


def _masked(match: re.Match[str]) -> str:
    start, end = match.span(match.lastgroup or 0)
    return f"{match.string[match.start() : start]}...{match.string[end : match.end()]}"


def quoted(text: str, secrets: Iterable[str] = ()) -> str:
    """Quote the start of a text on one line, with secrets masked: an error page may repeat our request."""
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "...")
    line = "".join(filter(str.isprintable, _LIKELY_SECRET.sub(_masked, " ".join(text.split()))))
    return f"'{line[:_QUOTED_CHARACTERS]}{'...' if line[_QUOTED_CHARACTERS:] else ''}'"
