"""Leader election on a Lease. It measures time locally, and never trusts the timestamps in the Lease."""

import logging
import math
import random
import socket
import time
import uuid
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from datetime import UTC, datetime

import anyio

from cdi_async.runtime.auth.cluster import CredentialCache
from cdi_async.runtime.client.client import Client
from cdi_async.runtime.errors import (
    ApiError,
    ConfigError,
    ConflictError,
    LeaseLostError,
    NotFoundError,
    RequestError,
)
from cdi_async.runtime.objects import Json, Key, Kind, Resource

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Lease:
    """The Lease that replicas compete for. Times are seconds.

    The leader stops writing `renew_deadline` after its last renewal began; others wait for the whole `duration`.
    """

    namespace: str
    name: str
    _: KW_ONLY
    duration: int = 15
    renew_deadline: float = 10
    retry: float = 2

    def __post_init__(self) -> None:
        if not self.duration > self.renew_deadline > self.retry > 0:
            raise ValueError("A Lease needs duration > renew_deadline > retry > 0")


class _LeaseObject(Resource, frozen=True, kw_only=True):
    kind = Kind("coordination.k8s.io/v1", "Lease", "leases")


def _clock() -> float:
    # Unlike the monotonic clock, this one runs on while the machine is suspended.
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


class LeaderElection:
    """One replica's part in the election: `acquire`, then `hold` while it works, then `release`."""

    def __init__(self, lease: Lease, client: Client, credentials: CredentialCache) -> None:
        self._lease, self._client, self._credentials = lease, client, credentials
        self._key = Key(lease.namespace, lease.name)
        self._identity = f"{socket.gethostname()}_{uuid.uuid4()}"
        self._safe_until = -math.inf
        self._rival: Json | None = None
        self._rival_expires = -math.inf
        self._may_hold = False
        self._written: Json | None = None  # The record as we left it, which saves a renewal its read.
        self._last_failure = ""

    @property
    def leading(self) -> bool:
        return _clock() < self._safe_until

    def fence(self) -> None:
        """Raise unless the lease is certainly ours."""
        if not self.leading:
            raise LeaseLostError(
                f"Lost the Lease {self._key}: it was not renewed within {self._lease.renew_deadline:g} s, so another "
                f"replica may be leading. Start this one again to stand by. {self._last_failure}".strip()
            )

    async def acquire(self) -> None:
        first = True
        while True:
            try:
                await self._credentials.current()
                with anyio.move_on_after(self._lease.renew_deadline / 2):
                    if await self._claim():
                        log.info("Leading", extra={"lease": str(self._key)})
                        return
                    first = False
            except (RequestError, ConfigError) as error:
                if first and isinstance(error, ApiError) and error.status in (403, 422):
                    raise ConfigError(str(error)) from error
                if first and isinstance(error, NotFoundError):
                    raise ConfigError(
                        f"The namespace {self._key.namespace!r}, for the Lease {self._key.name}, does not exist. "
                        "Create it with kubectl create namespace, or name another with --namespace."
                    ) from error
                self._note(error)
            await anyio.sleep(self._lease.retry * random.uniform(0.5, 1))

    async def hold(self) -> None:
        """Renew for ever, or raise `LeaseLostError`."""
        pause = self._lease.retry
        while True:
            await anyio.sleep(min(pause, max(0, self._safe_until - _clock())))
            self.fence()
            pause, began = self._lease.retry / 4, _clock()
            try:
                # A slow credential plugin would never finish if it were cut off with each try.
                with anyio.move_on_after(self._safe_until - _clock()):
                    await self._credentials.current()
                with anyio.move_on_after(min(self._lease.renew_deadline / 2, self._safe_until - _clock())):
                    if await self._claim():
                        pause, self._last_failure = max(0, began + self._lease.retry - _clock()), ""
            except (RequestError, ConfigError) as error:
                self._note(error)

    async def release(self) -> None:
        """Let a standby in at once. Call this only when all work has stopped."""
        lapsed = -math.inf < self._safe_until <= _clock()  # Then writes that we cut off may still be on their way.
        self._safe_until = -math.inf
        if lapsed or not self._may_hold:
            return
        with anyio.move_on_after(self._lease.retry * 2):
            try:
                for _ in range(3):  # A renewal that we cancelled may still land in between.
                    record = await self._client.get_json(_LeaseObject.kind, self._key)
                    if not record or record.get("spec", {}).get("holderIdentity") != self._identity:
                        return
                    record["spec"] |= {"holderIdentity": "", "leaseDurationSeconds": 1}
                    with suppress(ConflictError):
                        await self._client.replace(_LeaseObject, record)
                        return
            except (RequestError, ConfigError) as error:
                self._note(error)

    async def _claim(self) -> bool:
        """Take or renew the lease, unless another holds it."""
        began = _clock()
        record, self._written = self._written, None
        record = record or await self._client.get_json(_LeaseObject.kind, self._key)
        spec: Json = record.get("spec", {}) if record else {}
        holder = spec.get("holderIdentity") or ""
        ours = holder == self._identity
        if holder and not ours:
            self._yield_to(holder, spec)
        # A Lease that was deleted says nothing of its last holder, who may still be at work.
        if not ours and (holder or not record) and _clock() < self._rival_expires:
            return False
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        spec = spec | {"holderIdentity": self._identity, "leaseDurationSeconds": self._lease.duration, "renewTime": now}
        if not ours:
            spec |= {"acquireTime": now, "leaseTransitions": spec.get("leaseTransitions", 0) + bool(record)}
        self._may_hold = True
        metadata = record["metadata"] if record else self._key._asdict()
        metadata.pop("managedFields", None)  # The server keeps them up.
        write = self._client.replace if record else self._client.create
        try:
            stored = (await write(_LeaseObject, {"metadata": metadata, "spec": spec})).metadata
        except ConflictError:
            return False
        guards = {"uid": stored.uid, "resourceVersion": stored.resource_version}
        self._written = {"metadata": metadata | guards, "spec": spec}
        self._safe_until = began + self._lease.renew_deadline
        return self.leading

    def _yield_to(self, holder: str, spec: Json) -> None:
        if self.leading:
            self._safe_until = -math.inf
            raise LeaseLostError(f"Lost the Lease {self._key} to {holder}. Start this replica again to stand by.")
        if spec != self._rival:
            if not self._rival or self._rival.get("holderIdentity") != holder:
                log.info("Standing by", extra={"lease": str(self._key), "leader": holder})
            self._rival = spec
            self._rival_expires = _clock() + spec.get("leaseDurationSeconds", self._lease.duration)

    def _note(self, error: Exception) -> None:
        if str(error) != self._last_failure:
            log.warning(str(error), extra={"lease": str(self._key)})
        self._last_failure = str(error)
