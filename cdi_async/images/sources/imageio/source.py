"""A disk in oVirt, or the changes in one of its snapshots."""

import logging
import re
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial

import anyio
import msgspec

from cdi_async.images.chunks import MIB, SECTOR
from cdi_async.images.errors import HttpStatusError, SettingError, SourceError
from cdi_async.images.formats.qcow2 import layer
from cdi_async.images.ranges import Extents, Ranges, Read
from cdi_async.images.sources.client import connect
from cdi_async.images.sources.imageio.daemon import Daemon
from cdi_async.images.sources.imageio.engine import DiskLockedError, Engine, Transfer, Volume
from cdi_async.images.sources.network import Login, Network, parse_url, split_login
from cdi_async.tasks import background

logger = logging.getLogger(__name__)

_READ_BYTES = 4 * MIB
_STARTING = ("initializing", "resuming")
_ENDED = ("cancelled", "finalizing_", "finished_")
_START_SECONDS = 600
_CLOSE_SECONDS = 20  # A pod has 30 after SIGTERM.
_LOGOUT_SECONDS = 3


class Pauses(msgspec.Struct, frozen=True, kw_only=True):
    """Seconds between requests to the engine."""

    locked: float = 10
    phase: float = 0.5
    keep_alive: float = 20


class ImageioSource(msgspec.Struct, frozen=True, kw_only=True):
    """The disk as it is, or at the snapshot `current`, or only what that has changed since the snapshot `previous`."""

    url: str
    login: Login
    disk_id: str
    current: str = ""
    previous: str = ""
    network: Network = Network()
    pauses: Pauses = Pauses()
    on_locked: Callable[[str], None] = logger.warning  # Called with a message for as long as the disk is locked.

    def __repr__(self) -> str:
        return "ImageioSource(...)"

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Extents]:
        """The transfer is closed however the block ends, cancellation included, so that the disk is unlocked."""
        if not re.fullmatch(r"[\w-]{1,100}", self.disk_id):
            raise SettingError(f"{self.disk_id[:100]!r} is not a disk's ID. Set diskId to the UUID that oVirt shows.")
        async with connect(self.network) as client, AsyncExitStack() as cleanup:
            engine = Engine(client, split_login(parse_url(self.url))[0].with_query(None), self.login)
            cleanup.push_async_callback(_log_out, engine)
            volume, transfer = await self._start(engine)
            cleanup.push_async_callback(self._close, engine, transfer)
            daemon = await Daemon.reach(client, (await self._until_ready(engine, transfer)).urls)
            async with background() as tasks:
                tasks.start_soon(self._keep_alive, engine, transfer, daemon)
                yield await self._extents(daemon, volume)

    async def _start(self, engine: Engine) -> tuple[Volume, Transfer]:
        while True:
            # Looked up each time, because what holds the lock may be a change to the snapshots.
            volume = await engine.find(self.disk_id, self.current)
            try:
                with anyio.CancelScope(shield=True):  # Or a transfer might exist whose ID we never learn.
                    return volume, await engine.start_transfer(volume, as_layer=bool(self.previous))
            except DiskLockedError as error:
                self.on_locked(
                    f"Waiting for oVirt to unlock the disk {self.disk_id} ({error}). "
                    "If this lasts, end the disk's other transfer or snapshot operation in oVirt."
                )
            await anyio.sleep(self.pauses.locked)

    async def _until_ready(self, engine: Engine, transfer: Transfer) -> Transfer:
        pause = self.pauses.phase / 16  # Short at first: the machine is down while its last delta waits.
        with anyio.move_on_after(_START_SECONDS):
            while transfer.phase in _STARTING:
                await anyio.sleep(pause)
                transfer, pause = await engine.refresh(transfer), min(2 * pause, self.pauses.phase)
        if transfer.phase != "transferring" or not transfer.urls:
            raise SourceError(
                f"oVirt has not started the transfer: its phase is {transfer.phase[:50]!r}. "
                "Look at the engine's events, and check that a host is up."
            )
        return transfer

    async def _keep_alive(self, engine: Engine, transfer: Transfer, daemon: Daemon) -> None:
        """The engine ends a transfer that looks idle, as ours does while the volume is zeroed or synced."""
        while True:
            await anyio.sleep(self.pauses.keep_alive)
            for sign_of_life in (partial(daemon.read, 0, SECTOR), partial(engine.act, transfer, "extend")):
                try:
                    await sign_of_life()
                except SourceError as error:
                    logger.warning("Cannot keep the transfer alive", extra={"cause": str(error)})

    async def _close(self, engine: Engine, transfer: Transfer) -> None:
        cause = "the engine takes too long"
        with anyio.move_on_after(_CLOSE_SECONDS, shield=True):
            for attempt in range(10):
                await anyio.sleep(attempt * self.pauses.phase)
                try:
                    phase = (await engine.refresh(transfer)).phase
                    if not phase.startswith(_ENDED):
                        await engine.act(transfer, "finalize" if phase == "transferring" else "cancel")
                    return
                except SourceError as error:
                    if isinstance(error, HttpStatusError) and error.status == 404:
                        return
                    cause = str(error)
        logger.warning("Cannot close the transfer, so the disk stays locked until it times out", extra={"cause": cause})

    async def _extents(self, daemon: Daemon, volume: Volume) -> Extents:
        size, data = await daemon.layout()
        # An old engine serves the qcow2 file whatever is asked for. If the size is the guest's, so are the bytes,
        # whatever they look like.
        if self.previous or (size != volume.size and await daemon.read(0, len(layer.MAGIC)) == layer.MAGIC):
            return await layer.open_layer(daemon.read, size, parent=self.previous)
        return Extents(size=size, reads=_reads(daemon, data), expected_bytes=data.total)


async def _reads(daemon: Daemon, data: Ranges) -> AsyncIterator[Read]:
    for offset, length in data.pieces(_READ_BYTES):
        yield partial(daemon.read_chunks, offset, length)


async def _log_out(engine: Engine) -> None:
    with anyio.move_on_after(_LOGOUT_SECONDS, shield=True), suppress(SourceError):  # The token expires by itself.
        await engine.log_out()
