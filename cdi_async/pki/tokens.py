"""Signed, short-lived permissions to upload into one claim, or to clone one source into one target."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import jwt
import msgspec
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from cdi_async.errors import UserError
from cdi_async.pki.certificates import read_key

LIFETIME = timedelta(minutes=5)
UPLOAD = "Upload"
CLONE = "Clone"

_ISSUER = "cdi-apiserver"
_ALGORITHM = "PS256"
_LEEWAY_SECONDS = 10
_PEM_BLOCK = re.compile(rb"(?:Valid until: (\S+)\s+)?(-----BEGIN [^-]+-----.+?-----END [^-]+-----)", re.DOTALL)
_FOREIGN = "The token is damaged, or was not signed by this installation."


class InvalidTokenError(UserError):
    """A token was rejected. The message never quotes it."""


class ExpiredTokenError(InvalidTokenError):
    pass


class GroupVersionResource(msgspec.Struct, frozen=True):
    group: str = ""
    version: str = ""
    resource: str = ""


CLAIMS = GroupVersionResource("", "v1", "persistentvolumeclaims")
SNAPSHOTS = GroupVersionResource("snapshot.storage.k8s.io", "v1", "volumesnapshots")


class Grant(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What a token allows. Uploads and clones share a key, so a reader must check `operation`."""

    operation: str = ""
    namespace: str = ""
    name: str = ""
    resource: GroupVersionResource = GroupVersionResource()
    params: dict[str, str] = {}

    @classmethod
    def upload(cls, namespace: str, claim: str) -> "Grant":
        return cls(operation=UPLOAD, namespace=namespace, name=claim, resource=CLAIMS)

    @classmethod
    def clone(
        cls, resource: GroupVersionResource, namespace: str, name: str, *, target_namespace: str, target_name: str
    ) -> "Grant":
        params = {"targetNamespace": target_namespace, "targetName": target_name}
        return cls(operation=CLONE, namespace=namespace, name=name, resource=resource, params=params)


class PublicKey(NamedTuple):
    key: rsa.RSAPublicKey
    valid_until: datetime | None = None  # Set once the key has been replaced.


class _Validity(msgspec.Struct, frozen=True):
    iss: str
    nbf: float
    exp: float


def sign(grant: Grant, key: rsa.RSAPrivateKey, now: datetime, lifetime: timedelta = LIFETIME) -> str:
    start = int(now.timestamp())
    validity = {"iss": _ISSUER, "iat": start, "nbf": start, "exp": int((now + lifetime).timestamp())}
    return jwt.encode(msgspec.to_builtins(grant) | validity, key, algorithm=_ALGORITHM)


def verify(token: str, keys: rsa.RSAPublicKey | Sequence[PublicKey], at: datetime) -> Grant:
    """The token's grant, if it was valid at `at`. Otherwise raises `InvalidTokenError`."""
    return verify_with_signer(token, keys if isinstance(keys, Sequence) else [PublicKey(keys)], at)[0]


def verify_with_signer(token: str, keys: Sequence[PublicKey], at: datetime) -> tuple[Grant, rsa.RSAPublicKey]:
    """As `verify`, and also which of the keys signed it."""
    for key, valid_until in keys:
        if not valid_until or at <= valid_until:
            with suppress(jwt.PyJWTError, UnicodeError):
                return _grant_in(jwt.PyJWS().decode(token, key, algorithms=[_ALGORITHM]), at), key
    raise InvalidTokenError(_FOREIGN)


def _grant_in(payload: bytes, at: datetime) -> Grant:
    try:
        validity = msgspec.json.decode(payload, type=_Validity)
        grant = msgspec.json.decode(payload, type=Grant)
    except msgspec.DecodeError:
        raise InvalidTokenError(_FOREIGN) from None
    if validity.iss != _ISSUER:
        raise InvalidTokenError("The token has another issuer.")
    if at.timestamp() > validity.exp + _LEEWAY_SECONDS:
        raise ExpiredTokenError("The token has expired. Request a new one.")
    if at.timestamp() < validity.nbf - _LEEWAY_SECONDS:
        raise InvalidTokenError("The token is not valid yet. Check the nodes' clocks.")
    return grant


def read_signing_key(pem: bytes) -> rsa.RSAPrivateKey:
    key = read_key(pem)
    if not isinstance(key, rsa.RSAPrivateKey):
        raise UserError("The signing key is not an RSA private key in PEM. Use id_rsa of Secret cdi-api-signing-key.")
    return key


def with_end_of_validity(pem: bytes, valid_until: datetime) -> bytes:
    return f"Valid until: {valid_until.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}\n".encode() + pem


def read_public_keys(pem: bytes) -> tuple[PublicKey, ...]:
    """One or more keys in PEM. One that has been replaced follows a line from `with_end_of_validity`."""
    return tuple(
        PublicKey(read_public_key(block), datetime.fromisoformat(end.decode()).astimezone(UTC) if end else None)
        for end, block in _PEM_BLOCK.findall(pem) or [(b"", pem)]
    )


def read_public_key(pem: bytes) -> rsa.RSAPublicKey:
    try:
        key = serialization.load_pem_public_key(pem)
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, rsa.RSAPublicKey):
        raise UserError("The public key is not an RSA public key in PEM. Use id_rsa.pub of Secret cdi-api-signing-key.")
    return key
