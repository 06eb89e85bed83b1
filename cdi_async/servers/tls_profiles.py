"""The TLS versions and ciphers that a CDIConfig's `tlsSecurityProfile` stands for."""

import ssl
from functools import lru_cache

from cdi_async.api.cdiconfig import TlsSecurityProfile
from cdi_async.pki.tls import TlsSettings

_VERSIONS = {
    "VersionTLS10": ssl.TLSVersion.TLSv1,
    "VersionTLS11": ssl.TLSVersion.TLSv1_1,
    "VersionTLS12": ssl.TLSVersion.TLSv1_2,
    "VersionTLS13": ssl.TLSVersion.TLSv1_3,
}
_ALLOW_OLD = ":@SECLEVEL=0"  # Without it, OpenSSL 3 speaks nothing older than TLS 1.2.


@lru_cache(maxsize=4)
def tls_settings(profile: TlsSecurityProfile | None) -> TlsSettings:
    match profile:
        case TlsSecurityProfile(type="Modern"):
            return TlsSettings(ssl.TLSVersion.TLSv1_3)
        case TlsSecurityProfile(type="Old"):
            return TlsSettings(ssl.TLSVersion.TLSv1, f"{TlsSettings().ciphers}:ECDHE+AES:kRSA+AES{_ALLOW_OLD}")
        case TlsSecurityProfile(type="Custom", custom=custom) if custom:
            minimum = _VERSIONS.get(custom.min_tls_version, ssl.TLSVersion.TLSv1_2)
            if not custom.ciphers:
                return TlsSettings(minimum)
            if not (ciphers := ":".join(name for name in custom.ciphers if name in _ciphers_before_tls13())):
                return TlsSettings(ssl.TLSVersion.TLSv1_3)
            return TlsSettings(minimum, ciphers + (_ALLOW_OLD if minimum < ssl.TLSVersion.TLSv1_2 else ""))
    return TlsSettings()


def _ciphers_before_tls13() -> set[str]:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_ciphers(f"ALL:!aNULL{_ALLOW_OLD}")
    return {cipher["name"] for cipher in context.get_ciphers() if cipher["protocol"] != "TLSv1.3"}
