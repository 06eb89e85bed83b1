"""Signed, short-lived permissions to upload into one claim, or to clone one source into one target."""

from datetime import datetime, timedelta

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


class _Validity(msgspec.Struct, frozen=True):
    iss: str
    nbf: float
    exp: float


def sign(grant: Grant, key: rsa.RSAPrivateKey, now: datetime, lifetime: timedelta = LIFETIME) -> str:
    start = int(now.timestamp())
    validity = {"iss": _ISSUER, "iat": start, "nbf": start, "exp": int((now + lifetime).timestamp())}
    return jwt.encode(msgspec.to_builtins(grant) | validity, key, algorithm=_ALGORITHM)


def verify(token: str, key: rsa.RSAPublicKey, at: datetime) -> Grant:
    """The token's grant, if it was valid at `at`. Otherwise raises `InvalidTokenError`."""
    try:
        payload = jwt.PyJWS().decode(token, key, algorithms=[_ALGORITHM])
        validity = msgspec.json.decode(payload, type=_Validity)
        grant = msgspec.json.decode(payload, type=Grant)
    except (jwt.PyJWTError, msgspec.DecodeError, UnicodeError):
        raise InvalidTokenError("The token is damaged, or was not signed by this installation.") from None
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


def read_public_key(pem: bytes) -> rsa.RSAPublicKey:
    try:
        key = serialization.load_pem_public_key(pem)
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, rsa.RSAPublicKey):
        raise UserError("The public key is not an RSA public key in PEM. Use id_rsa.pub of Secret cdi-api-signing-key.")
    return key
