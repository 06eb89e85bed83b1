"""The content of the Secret whose key signs tokens, and how that key is replaced. It does no I/O.

A new key is published first, and signs only once every upload proxy has had time to learn it. The old private key is
then forgotten. Its public key vouches for no moment after its last token has expired. A clone's token is checked as of
its DataVolume's creation, which nobody can backdate, so those that exist stay good.
"""

import hashlib
from collections.abc import Mapping
from datetime import datetime, timedelta

import msgspec
from cryptography.hazmat.primitives.asymmetric import rsa
from msgspec.structs import replace

from cdi_async.pki import tokens
from cdi_async.pki.certificates import key_pem, public_key_pem, read_key

PRIVATE_KEY = "id_rsa"
PUBLIC_KEY = "id_rsa.pub"
# The kubelet takes up to two minutes to bring a changed Secret to a pod.
PROPAGATION = timedelta(minutes=3)

_ROTATION = "rotation.json"


class _Successor(msgspec.Struct, frozen=True, kw_only=True, rename="camel"):
    generation: int
    private_key: bytes
    signs_from: datetime


class _Retired(msgspec.Struct, frozen=True, kw_only=True, rename="camel"):
    public_key: bytes
    pin_key: bytes
    valid_until: datetime


class _Rotation(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    generation: int = 0
    successor: _Successor | None = None
    retired: tuple[_Retired, ...] = ()


class SigningKeys(msgspec.Struct, frozen=True):
    """The key that signs, with its successor and predecessors."""

    pem: bytes
    rotation: _Rotation = _Rotation()

    def __repr__(self) -> str:
        return f"SigningKeys(generation={self.generation})"

    @classmethod
    def load(cls, files: Mapping[str, bytes]) -> "SigningKeys":
        try:
            rotation = msgspec.json.decode(files.get(_ROTATION, b"{}"), type=_Rotation)
        except msgspec.DecodeError:
            rotation = _Rotation()
        if rotation.successor and not is_usable(rotation.successor.private_key):
            rotation = replace(rotation, successor=None)
        return cls(files.get(PRIVATE_KEY, b""), rotation)

    def files(self) -> dict[str, bytes]:
        """The current key comes first among the public ones: earlier releases read only that one."""
        successor, retired = self.rotation.successor, self.rotation.retired
        private = (self.pem, successor.private_key) if successor else (self.pem,)
        public = [public_key_pem(tokens.read_signing_key(each)) for each in private]
        public += [tokens.with_end_of_validity(each.public_key, each.valid_until) for each in retired]
        return {PRIVATE_KEY: self.pem, PUBLIC_KEY: b"".join(public), _ROTATION: msgspec.json.encode(self.rotation)}

    @property
    def generation(self) -> int:
        return self.rotation.generation

    @property
    def changes_at(self) -> datetime | None:
        """When the successor is to take over, if there is one."""
        return self.rotation.successor.signs_from if self.rotation.successor else None

    def renewed(self, key: rsa.RSAPrivateKey, generation: int) -> "SigningKeys":
        """With this key in place of one that is missing or unreadable."""
        return SigningKeys(key_pem(key), replace(self.rotation, generation=max(generation, self.generation)))

    def with_successor(self, key: rsa.RSAPrivateKey, generation: int, now: datetime) -> "SigningKeys":
        successor = _Successor(generation=generation, private_key=key_pem(key), signs_from=now + PROPAGATION)
        return SigningKeys(self.pem, replace(self.rotation, successor=successor))

    def advanced(self, now: datetime, token_lifetime: timedelta) -> "SigningKeys":
        """With the successor as the key that signs, if its time has come."""
        if not (successor := self.rotation.successor) or now < successor.signs_from:
            return self
        retired = _Retired(
            public_key=public_key_pem(tokens.read_signing_key(self.pem)),
            # HMAC uses a key this long by its digest, so pins still verify without the private key.
            pin_key=hashlib.sha256(self.pem).digest(),
            valid_until=now + PROPAGATION + token_lifetime,
        )
        rotation = _Rotation(generation=successor.generation, retired=(retired, *self.rotation.retired))
        return SigningKeys(successor.private_key, rotation)

    def pin_key(self, signer: rsa.RSAPublicKey) -> bytes:
        """The HMAC key for the pinned source of a clone whose token `signer` verifies."""
        retired = (each for each in self.rotation.retired if tokens.read_public_key(each.public_key) == signer)
        return next((each.pin_key for each in retired), self.pem)


def is_usable(pem: bytes) -> bool:
    return isinstance(read_key(pem), rsa.RSAPrivateKey)
