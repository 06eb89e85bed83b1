"""Pure rules for when certificates are renewed, and which authority signs during a rotation."""

from collections.abc import Iterable
from datetime import datetime, timedelta

import msgspec
from cryptography import x509

from cdi_async.api.cdi import CertConfig, CertLifetime
from cdi_async.api.duration import parse_duration
from cdi_async.errors import UserError
from cdi_async.pki.certificates import Identity, KeyPair, bundle_pem, issue_leaf, new_ec_key, signed_by_any

_LATEST_RENEWAL = 0.8  # As a share of a certificate's life.
# A pod sees a change to a mounted bundle within about two minutes.
_PROPAGATION = timedelta(minutes=5)


class Lifetime(msgspec.Struct, frozen=True):
    duration: timedelta
    renew_after: timedelta

    @property
    def trust_delay(self) -> timedelta:
        """How long a routine renewal waits after a new authority is issued, so that peers trust it first."""
        return self.renew_after / 10

    def overridden(self, settings: CertLifetime, field: str) -> "Lifetime":
        duration = parse_duration(settings.duration) if settings.duration else self.duration
        renew_after = duration - parse_duration(settings.renew_before) if settings.renew_before else self.renew_after
        if min(duration, renew_after) < timedelta(seconds=1):
            raise UserError(f"spec.certConfig.{field} leaves a certificate no time. Set duration above renewBefore.")
        return Lifetime(duration, renew_after)


class Lifetimes(msgspec.Struct, frozen=True):
    authority: Lifetime = Lifetime(timedelta(hours=48), timedelta(hours=24))
    server: Lifetime = Lifetime(timedelta(hours=24), timedelta(hours=12))
    client: Lifetime = Lifetime(timedelta(hours=24), timedelta(hours=12))

    @classmethod
    def of(cls, config: CertConfig) -> "Lifetimes":
        default = cls()
        return cls(
            default.authority.overridden(config.ca, "ca"),
            default.server.overridden(config.server, "server"),
            default.client.overridden(config.client, "client"),
        )


class Authority(msgspec.Struct, frozen=True, kw_only=True):
    """A certificate authority: its current signer, and the bundle that also holds its unexpired predecessors."""

    signer: KeyPair
    bundle: tuple[x509.Certificate, ...]
    renew_at: datetime
    previous: KeyPair | None = None

    @property
    def bundle_pem(self) -> str:
        return bundle_pem(self.bundle)

    def issue_for_pod(self, identity: Identity, lifetime: Lifetime, now: datetime) -> KeyPair:
        """Issue a leaf for immediate use. The previous signer signs until all peers can know the new one."""
        signer, previous = self.signer, self.previous
        if (
            previous
            and previous.certificate in self.bundle
            and now < signer.issued_at + _PROPAGATION
            and previous.valid_at(now + 2 * _PROPAGATION)
        ):
            signer = previous
        return issue_leaf(identity, new_ec_key(), signer, lifetime.duration, now)


class ServerCredentials(msgspec.Struct, frozen=True):
    files: dict[str, bytes]  # tls.crt, tls.key, and ca.crt for verifying clients.
    deadline: datetime  # When the pod must be replaced, to get new ones.


def renewal_time(pair: KeyPair, lifetime: Lifetime) -> datetime:
    return min(pair.issued_at + lifetime.renew_after, _latest_renewal(pair))


def leaf_renewal_time(
    leaf: KeyPair, identity: Identity, authority: Authority, lifetime: Lifetime, now: datetime
) -> datetime:
    """When to renew a leaf: `now` if it is unusable, else not before peers can know a new authority."""
    if not (leaf.valid_at(now) and identity.matches(leaf.certificate)):
        return now
    if not signed_by_any(leaf.certificate, authority.bundle):
        return now
    trusted_at = authority.signer.issued_at + lifetime.trust_delay
    return min(max(renewal_time(leaf, lifetime), trusted_at), _latest_renewal(leaf))


def next_bundle(old: Iterable[x509.Certificate], signer: KeyPair, now: datetime) -> tuple[x509.Certificate, ...]:
    """Every authority that has not expired, the signer among them. The order is kept, so that writers agree."""
    kept = tuple(dict.fromkeys(certificate for certificate in old if now < certificate.not_valid_after_utc))
    return kept if signer.certificate in kept else (signer.certificate, *kept)


def server_credentials(
    identity: Identity, servers: Authority, clients: Authority, lifetimes: Lifetimes, now: datetime
) -> ServerCredentials:
    """An upload pod's TLS files, with a deadline before its clients can move to an authority unknown to it."""
    leaf = servers.issue_for_pod(identity, lifetimes.server, now)
    clients_move = max(clients.renew_at, now) + lifetimes.client.trust_delay
    return ServerCredentials(
        files=leaf.files() | {"ca.crt": clients.bundle_pem.encode()},
        deadline=min(renewal_time(leaf, lifetimes.server), clients_move),
    )


def _latest_renewal(pair: KeyPair) -> datetime:
    return pair.issued_at + (pair.expires_at - pair.issued_at) * _LATEST_RENEWAL
