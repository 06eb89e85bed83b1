"""Asks vSphere where a machine's disk is, and what has changed on it. Every call blocks."""

import re
import socket
import ssl
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import msgspec
from pyVim.connect import SmartStubAdapter
from pyVmomi import vim, vmodl
from yarl import URL

from cdi_async.errors import printable
from cdi_async.images.errors import (
    ChangeTrackingError,
    DnsError,
    ImageError,
    LoginError,
    SourceError,
    TlsError,
    TransferError,
    UnknownCheckpointError,
    UnknownDiskError,
)
from cdi_async.images.ranges import Ranges
from cdi_async.images.sources.network import Login

_CHANGE_ID = re.compile(r"[0-9a-f]{2}([ -]?[0-9a-f]{2}){7,}/[0-9a-f]+", re.IGNORECASE)
_PATIENCE_SECONDS = 120
_TURN_ON_TRACKING = (
    "Turn on changed-block tracking (ctkEnabled) for the machine and the disk, and start the import again "
    "from a new snapshot."
)


class Location(msgspec.Struct, frozen=True, kw_only=True):
    """What VDDK needs to open a disk."""

    machine: str
    file: str
    snapshot: str = ""
    changes: Ranges | None = None  # Of a delta.


def _described(fault: Any, login: Login) -> str:
    text = f"{type(fault).__name__.rpartition('.')[2]}: {fault.msg or 'no message'}"
    return printable((text.replace(login.password, "***") if login.password else text)[:300]).rstrip(".")


@contextmanager
def _explained(url: URL, login: Login) -> Iterator[None]:
    where = f"vSphere at {url.origin()}"
    try:
        yield
    except ImageError:
        raise
    except vim.fault.InvalidLogin:
        raise LoginError(
            f"{where} refused the login. Check the Secret: accessKeyId is the user, and secretKey the password."
        ) from None
    except vim.fault.NoPermission as fault:
        privilege = fault.privilegeId or "that it needs"
        raise LoginError(f"{where} denies the user the privilege {privilege}. Add it to the user's role.") from None
    except vmodl.MethodFault as fault:
        raise SourceError(f"{where} failed ({_described(fault, login)}). Look at its events.") from None
    except ssl.SSLCertVerificationError as error:
        raise TlsError(
            f"The TLS certificate of {where} is not trusted: {error.verify_message}. "
            "Give its thumbprint, or its CA's certificate."
        ) from None
    except socket.gaierror:
        raise DnsError(f"Cannot resolve the host name {url.host}. Check its spelling, and DNS.") from None
    except OSError as error:
        cause = error.strerror or "it does not answer"
        raise TransferError(f"Cannot reach {where}: {cause}. Check the address and the network.") from None
    except Exception as error:  # pyVmomi has no class for an answer that it cannot read.
        raise SourceError(
            f"{url.origin()}/sdk does not answer as vCenter or ESXi does ({type(error).__name__}). Check the URL."
        ) from error


@contextmanager
def session(url: URL, login: Login, tls: ssl.SSLContext) -> Iterator[Any]:
    """The server's `ServiceContent`, logged in. What fails inside the block is raised as a SourceError."""
    with _explained(url, login):
        stub = SmartStubAdapter(
            host=url.host_subcomponent, port=url.port, sslContext=tls, httpConnectionTimeout=_PATIENCE_SECONDS
        )
        try:
            content = vim.ServiceInstance("ServiceInstance", stub).RetrieveContent()
            content.sessionManager.Login(login.user, login.password)
            try:
                yield content
            finally:
                with suppress(Exception):  # The session expires by itself.
                    content.sessionManager.Logout()
        finally:
            stub.DropConnections()


def _snapshots(trees: Iterable[Any], parent: str = "") -> Iterator[tuple[str, Any]]:
    """Each snapshot's path and its node in the tree."""
    for tree in trees:
        yield (path := parent + tree.name), tree
        yield from _snapshots(tree.childSnapshotList, f"{path}/")


def _files(disk: Any) -> Iterator[str]:
    """The disk's file, and those that it is a delta of."""
    backing = disk.backing
    while backing:
        yield getattr(backing, "fileName", "")
        backing = getattr(backing, "parent", None)


class Machine:
    def __init__(self, content: Any, uuid: str) -> None:
        search, self._collector = content.searchIndex, content.propertyCollector
        self._machine = search.FindByUuid(None, uuid, True, True) or search.FindByUuid(None, uuid, True, False)
        if not self._machine:
            raise UnknownDiskError(
                f"vSphere shows this user no machine with the instance or BIOS UUID {uuid[:100]!r}. "
                "Check uuid, and the user's rights."
            )
        info = self._property(self._machine, "snapshot")
        self._snapshots = list(_snapshots(info.rootSnapshotList if info else ()))

    def _property(self, owner: Any, path: str) -> Any:
        """None if it is unset. pyVmomi's attributes use an undocumented call, which vcsim answers wrongly then."""
        query = vmodl.query.PropertyCollector
        wanted = query.FilterSpec(
            objectSet=[query.ObjectSpec(obj=owner)], propSet=[query.PropertySpec(type=type(owner), pathSet=[path])]
        )
        result = self._collector.RetrievePropertiesEx([wanted], query.RetrieveOptions())
        for found in result.objects if result else ():
            if found.missingSet:
                raise found.missingSet[0].fault
            if found.propSet:
                return found.propSet[0].val
        return None

    def _disks(self, machine_or_snapshot: Any) -> list[Any]:
        devices = self._property(machine_or_snapshot, "config.hardware.device") or ()
        return [each for each in devices if isinstance(each, vim.vm.device.VirtualDisk)]

    def locate(self, file: str, current: str, previous: str) -> Location:
        """Find the disk that has or had this file: as it is, or at the snapshot `current`."""
        disk, machine = self._disk_with(file), self._machine._moId
        if not current:
            return Location(machine=machine, file=file)
        snapshot, disk_then = self._at_snapshot(current, disk)
        changes = self._changes(snapshot, disk_then, self._change_id(previous, disk)) if previous else None
        return Location(machine=machine, file=disk_then.backing.fileName, snapshot=snapshot._moId, changes=changes)

    def _disk_with(self, file: str) -> Any:
        known: list[str] = []
        for holder in (self._machine, *(tree.snapshot for _, tree in self._snapshots)):
            disks = self._disks(holder)
            # Two disks may be deltas of one file, so a disk's own file counts first.
            for disk in sorted(disks, key=lambda each: next(_files(each), "") != file):
                if file in _files(disk):
                    return disk
            known = known or [next(_files(disk), "") for disk in disks]
        listed = printable(", ".join(known)[:500]) or "it has none"
        raise UnknownDiskError(f"The machine has no disk {file[:300]!r}. Set backingFile to one of its own: {listed}.")

    def _at_snapshot(self, name: str, disk: Any) -> tuple[Any, Any]:
        """The snapshot with this ID, name or path, and its version of the disk."""
        found = [tree for _, tree in self._snapshots if tree.snapshot._moId == name]
        found = found or [tree for path, tree in self._snapshots if name in (path, tree.name)]
        if len(found) != 1:
            raise UnknownCheckpointError(
                f"The machine has {len(found) or 'no'} snapshots called {name!r}. Name a checkpoint by its snapshot's "
                "ID, as in snapshot-42, and keep that snapshot until it has been copied."
            )
        for other in self._disks(found[0].snapshot):
            if other.diskObjectId == disk.diskObjectId if disk.diskObjectId else other.key == disk.key:
                return found[0].snapshot, other
        raise UnknownCheckpointError(f"The snapshot {name!r} does not include this disk. Take a new snapshot.")

    def _change_id(self, previous: str, disk: Any) -> str:
        if _CHANGE_ID.fullmatch(previous):
            return previous
        if change_id := getattr(self._at_snapshot(previous, disk)[1].backing, "changeId", None):
            return str(change_id)
        raise ChangeTrackingError(f"Changes were not tracked when {previous!r} was taken. {_TURN_ON_TRACKING}")

    def _changes(self, snapshot: Any, disk: Any, change_id: str) -> Ranges:
        changes, offset = Ranges(), 0
        while offset < (disk.capacityInBytes or disk.capacityInKB * 1024):
            try:
                page = self._machine.QueryChangedDiskAreas(snapshot, disk.key, offset, change_id)
            except (vim.fault.FileFault, vim.fault.NotFound, vmodl.fault.InvalidArgument) as fault:
                raise ChangeTrackingError(
                    f"vSphere cannot tell what has changed since {change_id!r} ({printable(str(fault.msg)[:200])}): "
                    f"tracking is off, or was reset. {_TURN_ON_TRACKING}"
                ) from None
            for area in page.changedArea:
                changes.add(area.start, area.length)
            if page.startOffset + page.length <= offset:
                if page.changedArea:
                    raise SourceError(f"vSphere's list of changes does not get past byte {offset}. Look at its events.")
                break
            offset = page.startOffset + page.length
        return changes
