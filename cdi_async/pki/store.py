"""Keeps authorities, leaves and the signing key in the install namespace.

Every write is conditional. The loser of a race reads again and uses what the winner wrote.
"""

import logging
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from datetime import UTC, datetime, timedelta

import msgspec
import tenacity
from anyio import to_thread
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import rsa

from cdi_async.api import names
from cdi_async.api.core import ConfigMap, Secret
from cdi_async.api.duration import DurationError, format_duration, parse_duration
from cdi_async.errors import UserError
from cdi_async.installation import OPERATOR
from cdi_async.pki import tokens
from cdi_async.pki.certificates import (
    Identity,
    KeyPair,
    bundle_pem,
    is_authority,
    issue_authority,
    issue_leaf,
    new_rsa_key,
    read_bundle,
)
from cdi_async.pki.rotation import Authority, Lifetime, Lifetimes, leaf_renewal_time, next_bundle, renewal_time
from cdi_async.pki.signing_key import SigningKeys, is_usable
from cdi_async.runtime import Client, ConflictError, Json, Key, Resource, metadata_patch, timestamp

log = logging.getLogger(__name__)

BUNDLE_KEY = "ca-bundle.crt"

_TLS = "kubernetes.io/tls"
_PREVIOUS = "previous"
_KEY_GENERATION = f"{names.GROUP}/tokenKeyGeneration"  # For people: that of the key which signs now.
# CDI's names, from OpenShift. They copy the certificate's dates, and a past end asks for a renewal.
_NOT_BEFORE = "auth.openshift.io/certificate-not-before"
_NOT_AFTER = "auth.openshift.io/certificate-not-after"

_retry_on_conflict = tenacity.retry(
    retry=tenacity.retry_if_exception_type(ConflictError), stop=tenacity.stop_after_attempt(8), reraise=True
)


def bundle_name(signer: str) -> str:
    return f"{signer}-bundle"


@dataclass(frozen=True)
class CertificateStore:
    """Creates and renews certificate Secrets, with `labels` and `owner`. It writes only what has to change."""

    client: Client
    namespace: str
    _: KW_ONLY
    lifetimes: Lifetimes = field(default_factory=Lifetimes)
    labels: Mapping[str, str] = field(default_factory=dict)
    owner: Json | None = None

    @_retry_on_conflict
    async def ensure_authority(self, name: str, now: datetime) -> Authority:
        """Create or renew a signer and put it in its bundle. Call again at its `renew_at`.

        Leaves are a separate step, so that the caller can first copy the bundle to wherever else it is trusted.
        """
        return await self._ensure_authority(name, await self._get(name), now)

    @_retry_on_conflict
    async def obtain_authority(self, name: str, now: datetime) -> Authority:
        """The authority to sign with: the operator's if it manages this Secret, else as `ensure_authority`."""
        secret = await self._get(name)
        if not (secret and _managed_by_operator(secret)):
            return await self._ensure_authority(name, secret, now)
        bundle = _bundle(await self.client.get(ConfigMap, Key(self.namespace, bundle_name(name))))
        # Just after a renewal, only the previous signer is in the bundle.
        candidates = (KeyPair.load(secret.data), KeyPair.load(secret.data, _PREVIOUS))
        usable = [pair for pair in candidates if pair and pair.valid_at(now) and pair.certificate in bundle]
        if not usable:
            raise UserError(
                f"The certificate authority in Secret {secret.key} has expired or is not in its bundle, and the "
                "operator has not renewed it. Check that Deployment cdi-operator is running."
            )
        renew_at = renewal_time(usable[0], _recorded_lifetime(secret) or self.lifetimes.authority)
        return Authority(signer=usable[0], bundle=bundle, renew_at=renew_at, previous=next(iter(usable[1:]), None))

    @_retry_on_conflict
    async def ensure_leaf(self, name: str, identity: Identity, authority: Authority, now: datetime) -> datetime:
        """Create or renew a TLS Secret. Returns when to call again."""
        lifetime = self.lifetimes.server if identity.hosts else self.lifetimes.client
        secret = await self._get(name)
        leaf = KeyPair.load(secret.data) if secret and not _renewal_requested(secret, lifetime, now) else None
        files: dict[str, bytes] = {}
        if not leaf or now >= leaf_renewal_time(leaf, identity, authority, lifetime, now):
            key = await to_thread.run_sync(new_rsa_key)
            leaf = issue_leaf(identity, key, authority.signer, lifetime.duration, now)
            files = leaf.files()
        await self._write_pair(name, secret, leaf, files, lifetime)
        return leaf_renewal_time(leaf, identity, authority, lifetime, now)

    async def ensure_signing_key(self) -> rsa.RSAPrivateKey:
        """The key that signs tokens now."""
        return tokens.read_signing_key((await self.keep_signing_keys(0, datetime.now(UTC))).pem)

    @_retry_on_conflict
    async def keep_signing_keys(
        self, generation: int, now: datetime, token_lifetime: timedelta = tokens.LIFETIME
    ) -> SigningKeys:
        """Create the key that signs tokens, or replace one of a lower generation. Call again at its `changes_at`.

        The Secret is never owned, so that tokens outlive a reinstall.
        """
        secret = await self._get(names.SIGNING_KEY)
        data = secret.data if secret else {}
        keys = before = SigningKeys.load(data)
        if not is_usable(keys.pem):
            keys = keys.renewed(await to_thread.run_sync(new_rsa_key), generation)
        keys = keys.advanced(now, token_lifetime)
        if generation > keys.generation and not keys.changes_at:
            keys = keys.with_successor(await to_thread.run_sync(new_rsa_key), generation, now)
        changes = {name: content for name, content in keys.files().items() if data.get(name) != content}
        annotations = {_KEY_GENERATION: str(keys.generation)}
        await self._write(Secret, names.SIGNING_KEY, secret, changes, annotations=annotations, owned=False)
        if keys.pem != before.pem:
            log.info("A new key signs tokens", extra={"generation": keys.generation})
        return keys

    async def _ensure_authority(self, name: str, secret: Secret | None, now: datetime) -> Authority:
        lifetime, data = self.lifetimes.authority, secret.data if secret else {}
        signer, previous = KeyPair.load(data), KeyPair.load(data, _PREVIOUS)
        if signer and not (signer.valid_at(now) and is_authority(signer.certificate)):
            signer = None
        files: dict[str, bytes] = {}
        requested = secret and _renewal_requested(secret, lifetime, now)
        if not signer or requested or now >= renewal_time(signer, lifetime):
            key = await to_thread.run_sync(new_rsa_key)
            previous, signer = signer, issue_authority(name, key, lifetime.duration, now)
            files = signer.files() | (previous.files(_PREVIOUS) if previous else {})
        await self._write_pair(name, secret, signer, files, lifetime)

        config_map = await self.client.get(ConfigMap, Key(self.namespace, bundle_name(name)))
        # With the previous signer, a bundle that was lost still covers the leaves that are in use.
        bundle = next_bundle((*_bundle(config_map), *([previous.certificate] if previous else ())), signer, now)
        pem = bundle_pem(bundle)
        changes = {} if config_map and config_map.data.get(BUNDLE_KEY) == pem else {BUNDLE_KEY: pem}
        await self._write(ConfigMap, bundle_name(name), config_map, changes)
        return Authority(signer=signer, bundle=bundle, renew_at=renewal_time(signer, lifetime), previous=previous)

    async def _get(self, name: str) -> Secret | None:
        return await self.client.get(Secret, Key(self.namespace, name))

    async def _write_pair(
        self, name: str, old: Secret | None, pair: KeyPair, files: Mapping[str, bytes], lifetime: Lifetime
    ) -> None:
        settings = {"lifetime": format_duration(lifetime.duration), "refresh": format_duration(lifetime.renew_after)}
        annotations = {
            names.CERT_CONFIG: msgspec.json.encode(settings).decode(),
            _NOT_BEFORE: timestamp(pair.issued_at),
            _NOT_AFTER: timestamp(pair.expires_at),
        }
        await self._write(Secret, name, old, files, annotations=annotations, secret_type=_TLS)
        if files:
            log.info("Issued a certificate", extra={"secret": f"{self.namespace}/{name}"})

    async def _write(
        self,
        kind: type[Resource],
        name: str,
        old: Resource | None,
        data: Mapping[str, str | bytes],
        *,
        annotations: Mapping[str, str] | None = None,
        secret_type: str = "",
        owned: bool = True,
    ) -> None:
        owner = self.owner if owned else None
        if old is None:
            metadata = {
                "name": name,
                "namespace": self.namespace,
                "labels": dict(self.labels),
                "annotations": annotations,
                "ownerReferences": [owner] if owner else [],
            }
            typed = {"type": secret_type} if secret_type else {}
            await self.client.create(kind, {"metadata": metadata, "data": data, **typed})
            return
        patch = metadata_patch(old, labels=self.labels, annotations=annotations)
        if owner and all(each.uid != owner["uid"] for each in old.metadata.owner_references):
            others = [each for each in old.metadata.owner_references if not each.controller]
            patch.setdefault("metadata", {})["ownerReferences"] = [*others, owner]
        await self.client.patch(old, patch | ({"data": data} if data else {}))


def _bundle(config_map: ConfigMap | None) -> tuple[x509.Certificate, ...]:
    return read_bundle(config_map.data.get(BUNDLE_KEY, "")) if config_map else ()


def _managed_by_operator(secret: Secret) -> bool:
    owners = secret.metadata.owner_references
    return secret.labels.get(names.MANAGED_BY_LABEL) == OPERATOR or any(owner.kind == "CDI" for owner in owners)


def _recorded_lifetime(secret: Secret) -> Lifetime | None:
    try:
        settings = msgspec.json.decode(secret.annotations[names.CERT_CONFIG], type=dict[str, str])
        return Lifetime(parse_duration(settings["lifetime"]), parse_duration(settings["refresh"]))
    except (KeyError, msgspec.DecodeError, DurationError):
        return None


def _renewal_requested(secret: Secret, lifetime: Lifetime, now: datetime) -> bool:
    """Whether an administrator has changed the lifetime, or has annotated the certificate as ended."""
    if _recorded_lifetime(secret) not in (None, lifetime):
        return True
    try:
        return datetime.fromisoformat(secret.annotations[_NOT_AFTER]).astimezone(UTC) <= now
    except (KeyError, ValueError, OverflowError):
        return False
