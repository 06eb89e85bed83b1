"""Detects formats by their first bytes, and refuses what is not a disk."""

import re
from collections.abc import Iterable

from cdi_async.images.chunks import Reader
from cdi_async.images.errors import InvalidImageError, NotADiskError, WebPageError
from cdi_async.images.formats import signatures, text
from cdi_async.images.formats.signatures import Kind, Signature

_COMPRESSIONS = {
    "gzip": rb"\x1f\x8b\x08[\x00-\x1f]",
    "xz": rb"\xfd7zXZ\x00",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",  # A frame, or a skippable one as pzstd begins with.
    "bzip2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",
}
_FORMATS = {
    "qcow2": rb"QFI\xfb(?!\0\0\0\x01)",
    "vmdk": rb"KDMV",
    "vdi": rb".{64}\x7f\x10\xda\xbe",
    "vhd": rb"conectix",
    "vhdx": rb"vhdxfile",
}
_WEB_PAGE = re.compile(
    r"\s*<(!doctype\s|!--|\?xml\s|(html|head|body|title|meta|script|div|h1|a|p|error)[\s>])", re.IGNORECASE
)
# Text files that only point to a disk: the pattern, and the remedy.
_POINTERS = {
    "vmdk descriptor": (
        r"(?im)^[ \t]*(# Disk DescriptorFile|createType[ \t]*=)",
        "Make one image of it and the files that it names, with qemu-img convert.",
    ),
    "ovf descriptor": (r"<(\w+:)?Envelope\s[^>]*ovf", "Import the disk file that it names."),
    "git-lfs pointer": (r"\Aversion https://git-lfs", "Use the address of the file that it stands for."),
}
AS_IT_IS = (
    "To write the bytes as they are, use --format raw, or the annotation cdi.kubevirt.io/storage.import.format: raw."
)
AS_FILES = "To store its files on the volume, use --archive, or contentType: archive."
_CHECK_THE_URL = "Check that the URL leads straight to the file, and whether it needs a login."


def _match(patterns: dict[str, bytes], head: bytes) -> str | None:
    return next((name for name, pattern in patterns.items() if signatures.matches(pattern, head)), None)


def compression_of(reader: Reader) -> str | None:
    return _match(_COMPRESSIONS, reader.peek(16))


def converted_format_of(reader: Reader) -> str | None:
    return _match(_FORMATS, reader.peek(128))


def signature_of(reader: Reader) -> Signature | None:
    return signatures.by_header(reader.peek(signatures.HEAD_BYTES))


def archive_of(reader: Reader) -> str | None:
    """The format of an archive that may be searched for a disk."""
    signature = None if converted_format_of(reader) else signature_of(reader)
    return signature.name if signature and signature.name in signatures.OPENED_ARCHIVES else None


def refusal(signature: Signature) -> NotADiskError:
    name, kind = signature
    return NotADiskError(f"Invalid format {name} for image: it is {kind.description}. {kind.remedy} {AS_IT_IS}")


def cut_short(size: int, promised: int) -> NotADiskError:
    return NotADiskError(
        f"The disk is truncated, or only its first part: it has {size} bytes, but its GPT has a partition that ends at "
        f"{promised}. {Kind.PART.remedy} {AS_IT_IS}"
    )


def refuse_empty(reader: Reader) -> None:
    if not reader.peek(1):
        raise InvalidImageError("The image is empty: it has 0 bytes. Check that the source is the right file.")


def _refuse_text(reader: Reader, secrets: Iterable[str], wanted: str, *remedies: str) -> None:
    start = text.leading(reader)
    for name, (pattern, remedy) in _POINTERS.items():
        if re.search(pattern, start):
            raise NotADiskError(
                " ".join((f"Invalid format {name} for image: it only names a file.", remedy, *remedies))
            )
    if (is_page := _WEB_PAGE.match(start)) or text.is_text(reader):
        seen = len(reader.peek(text.LOOK_AHEAD))
        size = reader.length or (seen if seen < text.LOOK_AHEAD else f"at least {seen}")
        error, what = (WebPageError, "A web page") if is_page else (NotADiskError, "A text")
        cause = f"{what} of {size} bytes arrived in place of {wanted}: {text.quoted(start, secrets)}."
        raise error(" ".join((cause, _CHECK_THE_URL, *remedies)))


def require_tar(reader: Reader, secrets: Iterable[str] = ()) -> None:
    """Refuse content that is known not to be a tar archive, naming its format."""
    refuse_empty(reader)
    signature = signature_of(reader)
    name = signature.name if signature else converted_format_of(reader)
    if not name:
        _refuse_text(reader, secrets, "an archive")
    elif name not in signatures.TAR_NAMES:
        raise InvalidImageError(
            f"The content is not a tar archive: its format is {name}. "
            "Pack the files with tar, or import a disk without --archive or contentType: archive."
        )


def format_of(reader: Reader, secrets: Iterable[str] = ()) -> str:
    """The disk format, or an error for content that must not be taken as raw. No error quotes one of `secrets`."""
    refuse_empty(reader)
    if name := converted_format_of(reader):
        return name
    if signature := signature_of(reader):
        raise refusal(signature)
    _refuse_text(reader, secrets, "a disk image", AS_IT_IS)
    return "raw"
