"""A disk in vSphere, or its changed blocks."""

import logging
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

import anyio
import msgspec
from yarl import URL

from cdi_async.images.chunks import MIB
from cdi_async.images.errors import SettingError, VddkError
from cdi_async.images.ranges import Extent, Extents, Ranges, Read
from cdi_async.images.sources.network import Login, Network, parse_url, split_login
from cdi_async.images.sources.vddk import nbd, nbdkit, vsphere
from cdi_async.images.sources.vddk.trust import Trust

logger = logging.getLogger(__name__)

_READ_BYTES = 2 * MIB  # With more, a host that serves several imports runs out of memory.
_SHORTEST_QUERY = MIB  # A shorter range is quicker read than asked about.


class VddkSource(msgspec.Struct, frozen=True, kw_only=True):
    """The disk as it is, or at the snapshot `current`, or only what has changed by then since `previous`.

    A snapshot is given by its ID, name or path. `previous` may also be a change ID.
    """

    url: str
    login: Login
    machine_uuid: str
    backing_file: str
    library: Path  # VMware's vmware-vix-disklib-distrib.
    thumbprint: str = ""
    config_file: Path | None = None
    current: str = ""
    previous: str = ""
    network: Network = Network()  # Only its trust counts: VDDK uses no proxy.
    log: nbdkit.Log = msgspec.field(default_factory=nbdkit.Log)

    def __repr__(self) -> str:
        return "VddkSource(...)"

    def _locate(self, url: URL, trust: Trust) -> vsphere.Location:
        with vsphere.session(url, self.login.trimmed(), trust.context) as content:
            machine = vsphere.Machine(content, self.machine_uuid.strip())
            return machine.locate(self.backing_file, self.current, self.previous)

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Extents]:
        url, login = split_login(parse_url(self.url))[0], self.login.trimmed()
        if url.scheme != "https":
            raise SettingError("vSphere is reached only with TLS. Write its URL as https://host/sdk.")
        if not self.library.is_dir():
            raise VddkError(
                f"No VDDK is in {self.library}. The VDDK image's entrypoint must copy {self.library.name} to /opt."
            )
        trust = Trust(self.thumbprint, self.network)
        location = await anyio.to_thread.run_sync(self._locate, url, trust, abandon_on_cancel=True)
        settings = {
            "libdir": str(self.library),
            "config": str(self.config_file or ""),
            "server": url.raw_host or "",
            "port": "" if url.is_default_port() else str(url.port),
            "thumbprint": trust.thumbprint,
            "user": login.user,
            "vm": f"moref={location.machine}",
            "snapshot": location.snapshot,
            "transports": "file:nbdssl:nbd" if location.snapshot else "",
            "file": location.file,
        }
        async with nbdkit.serving(settings, login.password, self.log) as socket, nbd.connected(socket) as disk:
            yield await extents_of(disk, location.changes)


async def extents_of(disk: nbd.Connection, changes: Ranges | None) -> Extents:
    """The whole of a disk, or only its `changes`."""
    data, zeros = await _split(disk, Ranges([(0, disk.size)]) if changes is None else changes)

    async def read(offset: int, length: int) -> Iterable[Extent]:
        return [(offset, await disk.read(offset, length))]

    async def reads() -> AsyncIterator[Read]:
        yield zeros.as_zeros
        for offset, length in data.pieces(_READ_BYTES):
            yield partial(read, offset, length)

    return Extents(size=disk.size, reads=reads(), expected_bytes=data.total, is_delta=changes is not None)


async def _split(disk: nbd.Connection, wanted: Ranges) -> tuple[Ranges, Ranges]:
    """The ranges that hold data, and those that are known to be zeros."""
    data, zeros, can_ask = Ranges(), Ranges(), True
    for offset, length in wanted:
        end = offset + length
        while can_ask and end - offset >= _SHORTEST_QUERY:
            try:
                for run, is_zero in await disk.allocation(offset, end - offset):
                    (zeros if is_zero else data).add(offset, run := min(run, end - offset))
                    offset += run
            except nbd.NbdError as error:
                logger.warning("Reading the rest without asking what is allocated", extra={"cause": str(error)})
                can_ask = False
        data.add(offset, end - offset)
    return data, zeros
