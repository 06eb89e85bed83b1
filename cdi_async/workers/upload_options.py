"""What an upload is to be checked against, and which disk is to be taken from it."""

from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import unquote

from cdi_async import images
from cdi_async.api import names
from cdi_async.images.checksum import parse_checksum
from cdi_async.protocol.jobs import Volume
from cdi_async.protocol.routes import CHECKSUM_HEADER, MEMBER_HEADER


class Options(NamedTuple):
    checksum: str
    member: str

    @classmethod
    def of_claim(cls, headers: Mapping[str, str], volume: Volume) -> "Options":
        """The claim's annotations, as the proxy has just read them."""
        checksum = unquote(headers.get(CHECKSUM_HEADER, "")).strip()
        member = unquote(headers[MEMBER_HEADER]) if MEMBER_HEADER in headers else volume.member
        try:
            return cls(checksum and parse_checksum(checksum), member)
        except images.SettingError as error:
            raise images.SettingError(f"The PVC's annotation {names.IMPORT_CHECKSUM} is wrong: {error}") from error

    def with_metadata(self, metadata: Mapping[str, str]) -> "Options":
        """Add the sender's own wishes. It may choose another member, but cannot set the claim's checksum aside."""
        checksum = parse_checksum(metadata["checksum"]) if metadata.get("checksum") else self.checksum
        if self.checksum not in ("", checksum):
            raise images.SettingError(
                f"The PVC's annotation {names.IMPORT_CHECKSUM} asks for {self.checksum}, and the upload for "
                f"{checksum}. Leave out one of them."
            )
        return Options(checksum, metadata.get("member") or self.member)
