"""Makes and reads keys and certificates. Nothing here looks at a clock."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import datetime, timedelta

import msgspec
from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

PrivateKey = rsa.RSAPrivateKey | ec.EllipticCurvePrivateKey

# A certificate is valid this long before it is issued, for nodes whose clocks lag.
BACKDATING = timedelta(minutes=5)

_LONGEST_COMMON_NAME = 64
_PEM_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----")


class Identity(msgspec.Struct, frozen=True):
    """The subject of a leaf certificate: a server if it has host names, else a client."""

    common_name: str
    hosts: tuple[str, ...] = ()

    @classmethod
    def of_service(cls, service: str, namespace: str, *more_hosts: str) -> "Identity":
        return cls(service, (service, f"{service}.{namespace}", f"{service}.{namespace}.svc", *more_hosts))

    def matches(self, certificate: x509.Certificate) -> bool:
        if not self.hosts:
            return self.common_name in (
                name.value for name in certificate.subject.get_attributes_for_oid(NameOID.COMMON_NAME)
            )
        try:
            names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        except x509.ExtensionNotFound:
            return False
        return set(self.hosts) <= set(names.get_values_for_type(x509.DNSName))


class KeyPair(msgspec.Struct, frozen=True):
    certificate: x509.Certificate
    key: PrivateKey

    @property
    def issued_at(self) -> datetime:
        return self.certificate.not_valid_before_utc + BACKDATING

    @property
    def expires_at(self) -> datetime:
        return self.certificate.not_valid_after_utc

    def valid_at(self, now: datetime) -> bool:
        return self.certificate.not_valid_before_utc <= now < self.expires_at

    def files(self, stem: str = "tls") -> dict[str, bytes]:
        """The entries of a TLS Secret."""
        return {f"{stem}.crt": bundle_pem([self.certificate]).encode(), f"{stem}.key": key_pem(self.key)}

    @classmethod
    def load(cls, files: Mapping[str, bytes], stem: str = "tls") -> "KeyPair | None":
        """Read a TLS Secret's entries. None unless the certificate and key are readable and match."""
        certificates = read_bundle(files.get(f"{stem}.crt", b"").decode(errors="replace"))
        key = read_key(files.get(f"{stem}.key", b""))
        if not certificates or key is None or certificates[0].public_key() != key.public_key():
            return None
        return cls(certificates[0], key)


def new_rsa_key() -> rsa.RSAPrivateKey:
    """Generate an RSA key. It takes up to a second, so call it in a thread."""
    return rsa.generate_private_key(public_exponent=65537, key_size=2048)


def new_ec_key() -> ec.EllipticCurvePrivateKey:
    """Generate a P-256 key. It takes under a millisecond, which suits a certificate for one pod."""
    return ec.generate_private_key(ec.SECP256R1())


def key_pem(key: PrivateKey) -> bytes:
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
    )


def public_key_pem(key: PrivateKey) -> bytes:
    return key.public_key().public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo)


def read_key(pem: bytes) -> PrivateKey | None:
    try:
        # Validation would block for tens of milliseconds, and these keys are the installation's own.
        key = serialization.load_pem_private_key(pem, None, unsafe_skip_rsa_key_validation=True)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        return None
    return key if isinstance(key, PrivateKey) else None


def bundle_pem(certificates: Iterable[x509.Certificate]) -> str:
    return "".join(certificate.public_bytes(serialization.Encoding.PEM).decode() for certificate in certificates)


def read_bundle(pem: str) -> tuple[x509.Certificate, ...]:
    """Every certificate that can be read; a damaged one does not take the others with it."""
    certificates = []
    for block in _PEM_CERTIFICATE.findall(pem):
        with suppress(ValueError, x509.InvalidVersion):
            certificates.append(x509.load_pem_x509_certificate(block.encode()))
    return tuple(certificates)


def is_authority(certificate: x509.Certificate) -> bool:
    try:
        return certificate.extensions.get_extension_for_class(x509.BasicConstraints).value.ca
    except x509.ExtensionNotFound:
        return False


def signed_by_any(certificate: x509.Certificate, authorities: Iterable[x509.Certificate]) -> bool:
    for authority in authorities:
        with suppress(ValueError, TypeError, InvalidSignature):
            certificate.verify_directly_issued_by(authority)
            return True
    return False


def issue_authority(name: str, key: PrivateKey, duration: timedelta, now: datetime) -> KeyPair:
    # Verifiers look an issuer up by name, so no two generations may share one.
    subject = _name(f"{name[:40]}@{int(now.timestamp())}-{x509.random_serial_number() % 16**6:06x}")
    builder = _builder(subject, subject, key, now, now + duration, authority=True)
    return KeyPair(builder.sign(key, hashes.SHA256()), key)


def issue_leaf(identity: Identity, key: PrivateKey, signer: KeyPair, duration: timedelta, now: datetime) -> KeyPair:
    """A certificate that never outlives its signer. A client's name is never shortened, so it must fit 64 bytes."""
    subject = _name(identity.common_name[:_LONGEST_COMMON_NAME] if identity.hosts else identity.common_name)
    end = min(now + duration, signer.expires_at)
    builder = _builder(subject, signer.certificate.subject, key, now, end, authority=False)
    purpose = ExtendedKeyUsageOID.SERVER_AUTH if identity.hosts else ExtendedKeyUsageOID.CLIENT_AUTH
    builder = builder.add_extension(x509.ExtendedKeyUsage([purpose]), critical=False)
    if identity.hosts:
        builder = builder.add_extension(x509.SubjectAlternativeName(map(x509.DNSName, identity.hosts)), critical=False)
    with suppress(x509.ExtensionNotFound):
        # Copied from the signer, which may have derived its identifier in another way.
        own = signer.certificate.extensions.get_extension_for_class(x509.SubjectKeyIdentifier).value
        builder = builder.add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_subject_key_identifier(own), critical=False
        )
    return KeyPair(builder.sign(signer.key, hashes.SHA256()), key)


def _name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _builder(
    subject: x509.Name, issuer: x509.Name, key: PrivateKey, now: datetime, end: datetime, *, authority: bool
) -> x509.CertificateBuilder:
    usage = x509.KeyUsage(
        digital_signature=True,
        key_encipherment=isinstance(key, rsa.RSAPrivateKey),
        key_cert_sign=authority,
        crl_sign=False,
        content_commitment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(issuer)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - BACKDATING)
        .not_valid_after(end)
        .add_extension(x509.BasicConstraints(ca=authority, path_length=None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )
