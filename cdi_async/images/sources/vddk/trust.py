"""Decides whether a vSphere server's certificate is trusted, on every connection and before anything is sent."""

import hashlib
import re
import ssl

from cdi_async.images.errors import SettingError, TlsError
from cdi_async.images.sources.client import trusting
from cdi_async.images.sources.network import Network

_ALGORITHMS = {20: "sha1", 32: "sha256", 64: "sha512"}


def _parse(thumbprint: str) -> bytes:
    digits = re.sub(r"[\s:]", "", thumbprint)
    if not re.fullmatch(r"([0-9a-fA-F]{2})*", digits) or (digits and len(digits) // 2 not in _ALGORITHMS):
        raise SettingError(
            f"The thumbprint {thumbprint[:100]!r} is not valid. Give the SHA-1 or SHA-256 fingerprint of the server's "
            "certificate, as in 20:6C:8A:…"
        )
    return bytes.fromhex(digits)


class Trust:
    """A thumbprint, if there is one, takes the place of the network's authorities.

    pyVmomi's own check is not used, since it covers only the first of its connections.
    """

    def __init__(self, thumbprint: str, network: Network) -> None:
        self._pinned = _parse(thumbprint)
        self._seen = b""
        if self._pinned or network.insecure:
            self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            self.context.check_hostname, self.context.verify_mode = False, ssl.CERT_NONE
        else:
            self.context = trusting(network)
        check = self._check

        class CheckedSocket(ssl.SSLSocket):
            def do_handshake(self, block: bool = False) -> None:
                super().do_handshake(block)
                check(self.getpeercert(binary_form=True) or b"")

        self.context.sslsocket_class = CheckedSocket

    @property
    def thumbprint(self) -> str:
        """That of the accepted certificate, which VDDK needs for its own connections."""
        return self._seen.hex(":").upper()

    def _check(self, certificate: bytes) -> None:
        self._seen = hashlib.new(_ALGORITHMS.get(len(self._pinned), "sha1"), certificate).digest()
        if self._pinned and self._seen != self._pinned:
            raise TlsError(
                f"The server's certificate has the thumbprint {self.thumbprint}, not the one that was given. "
                "If the certificate was renewed, give the new thumbprint."
            )
