"""Picks the certificates with which a client can verify a host. Importing this loads `cryptography`."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from typing import NamedTuple

from cryptography import x509
from cryptography.x509.oid import NameOID

from cdi_async.pki.certificates import bundle_pem, is_authority, read_bundle


class Chain(NamedTuple):
    pem: str | None
    changes_at: datetime | None  # When a certificate next becomes valid or expires.


def chain_for(host: str, pem: str, now: datetime) -> Chain:
    """The host's longest-lived certificate and those that may have issued it; failing that, all that are valid."""
    certificates = [each for each in read_bundle(pem) if _is_well_formed(each)]
    spans = {each: (each.not_valid_before_utc, each.not_valid_after_utc) for each in certificates}
    valid = [each for each, (start, end) in spans.items() if start <= now < end]
    # A year's margin keeps the arithmetic of callers clear of the year 9999, in which some certificates end.
    coming = (moment for span in spans.values() for moment in span if now < moment < now + timedelta(days=365))
    return Chain(bundle_pem(_search(host, valid)).strip() or None, min(coming, default=None))


def _search(name: str, candidates: Sequence[x509.Certificate]) -> list[x509.Certificate]:
    matching = [each for each in candidates if _covers(each, name)]
    if not matching:
        return list(candidates)
    best = max(matching, key=lambda each: each.not_valid_after_utc)
    if is_authority(best) or best.issuer == best.subject:
        return [best]
    issuer = next((str(each.value) for each in best.issuer.get_attributes_for_oid(NameOID.COMMON_NAME)), "")
    return [best, *_search(issuer, [each for each in candidates if each is not best])]


def _covers(certificate: x509.Certificate, host: str) -> bool:
    try:
        alternatives = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    except x509.ExtensionNotFound:
        return False
    host = host.lower()
    accepted = (host, f"*.{host.partition('.')[2]}")
    return any(name.lower() in accepted for name in alternatives.get_values_for_type(x509.DNSName))


def _is_well_formed(certificate: x509.Certificate) -> bool:
    """Whether the extensions and names parse. `cryptography` parses them only on first use."""
    with suppress(ValueError, x509.DuplicateExtension, x509.UnsupportedGeneralNameType):
        _ = certificate.extensions, certificate.issuer, certificate.subject
        return True
    return False
