"""The headers of tus 1.0 (https://tus.io/protocols/resumable-upload), and what we add to it."""

import base64
import struct
from collections.abc import Mapping

from cdi_async.errors import UserError

VERSION = "1.0.0"
RESUMABLE = "Tus-Resumable"
OFFSET = "Upload-Offset"
LENGTH = "Upload-Length"
DEFER_LENGTH = "Upload-Defer-Length"
METADATA = "Upload-Metadata"
EXPIRES = "Upload-Expires"
METHOD_OVERRIDE = "X-HTTP-Method-Override"
CAPABILITIES = {"Tus-Version": VERSION, "Tus-Extension": "creation,creation-defer-length,termination,expiration"}
BYTES_TYPE = "application/offset+octet-stream"

# `sha256:<hex>` of the bytes before the offset. With it, a sender can tell whether they are the start of its file.
DIGEST = "Cdi-Upload-Digest"

# A body without the file's zeros. Each record is a `RECORD`, then its data. Offsets still count the file's bytes.
SPARSE_TYPE = "application/vnd.cdi-async.sparse"
RECORD = struct.Struct(">II")  # How many zeros come before the data, and the data's length.


class MetadataError(UserError):
    pass


def encode_metadata(metadata: Mapping[str, str]) -> str:
    pairs = ((key, value.encode(errors="surrogateescape")) for key, value in metadata.items() if value)
    return ",".join(f"{key} {base64.b64encode(value).decode()}" for key, value in pairs)


def decode_metadata(header: str) -> dict[str, str]:
    pairs = (pair.strip().partition(" ") for pair in header.split(","))
    try:
        header.encode("ascii")  # It is sent back as it came.
        return {
            key: base64.b64decode(value, validate=True).decode(errors="surrogateescape")
            for key, _, value in pairs
            if key
        }
    except ValueError as error:
        raise MetadataError(f"{METADATA} must be pairs of a key and a base64 value, with commas between.") from error
