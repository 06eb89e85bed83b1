"""Plays a CSI driver with its sidecars and the volume binder, on the real API server. The data is in the ledger.

The checks are those that external-provisioner makes before it passes a source to a driver, and snapshots are bound,
protected and deleted as external-snapshotter does it. The driver itself is a strict one: it clones only at the source's
size. Left out are the finalizers that both put on a source claim.
"""

from contextlib import asynccontextmanager
from functools import partial

from cdi_async.api import names, quantity
from cdi_async.api.core import Pod
from cdi_async.api.storage import (
    Claim,
    CSIDriver,
    PersistentVolume,
    StorageClass,
    VolumeSnapshot,
    VolumeSnapshotClass,
    VolumeSnapshotContent,
)
from cdi_async.api.storageprofile import StorageProfile
from cdi_async.runtime import Controller, Index, Key, Watch, via
from cdi_async.storage.requests import populator_request
from cdi_async.transfer.claim_users import by_mounted_claim, claims_of
from tests.support.kube import unique
from tests.support.volumes import uid

SNAPSHOTS = (VolumeSnapshot, VolumeSnapshotContent)
SNAPSHOT_CLASS = "snapshots"
_PROTECTION = "snapshot.storage.kubernetes.io/protection"
_BEING_DELETED = "snapshot.storage.kubernetes.io/volumesnapshot-being-deleted"
_RESIZE_PENDING = [{"type": "FileSystemResizePending", "status": "True"}]
_DRIVER = "example.com/driver"  # A label on PersistentVolumes.


def _awaited(claim):
    return [Key(claim.namespace, claim.spec.data_source.name)] if claim.spec.data_source and not claim.bound else []


def _content_key(snapshot):
    return Key("", snapshot.spec.source.volume_snapshot_content_name or f"snapcontent-{snapshot.metadata.uid}")


def _is_bound_to(content, snapshot):
    return bool(content) and content.spec.volume_snapshot_ref.uid == snapshot.metadata.uid


def _holder(_, volume):
    holder = volume.spec.claim_ref
    return [Key(holder.namespace, holder.name)] if holder else []


def _mode(claim):
    return claim.spec.volume_mode


async def _driver_of(client, claim):
    """The sidecars go by the volume, whatever its class says."""
    volume = await client.get_json(PersistentVolume.kind, Key("", claim.spec.volume_name))
    return volume and volume["spec"].get("csi", {}).get("driver")


_by_awaited = Index(Claim, _awaited)
_by_content = Index(VolumeSnapshot, lambda snapshot: [_content_key(snapshot)])
_by_holder = Index(PersistentVolume, lambda it: [it.spec.claim_ref.uid if it.spec.claim_ref else None])


class Driver:
    """It serves the claims of its classes in `namespaces`, a set that may grow."""

    def __init__(self, volumes, ledger, namespaces):
        self.name, self._volumes, self.ledger, self._namespaces = unique("driver"), volumes, ledger, namespaces
        self._disks = {}  # By the name of the volume.
        self.snapshots = {}  # By handle: the data, and its size.

    async def storage_class(self, strategy, **fields):
        """With the profile that the `storageprofile` controller would give it."""
        fields = {"annotations": {names.CLONE_STRATEGY: strategy}, "allowVolumeExpansion": True, **fields}
        kube, name = self._volumes.kube, await self._volumes.storage_class(provisioner=self.name, **fields)
        await kube.create(StorageProfile, name, spec={})
        await kube.set_status(StorageProfile, name, cloneStrategy=strategy, snapshotClass=SNAPSHOT_CLASS)
        return name

    async def filled_claim(self, kube, name, class_name, mode="Filesystem", **volume_spec):
        volume, holder = unique("filled"), {"namespace": kube.namespace, "name": name}
        body = self._volume(volume, class_name, mode, "1Gi", claimRef=holder, **volume_spec)
        await kube.create(PersistentVolume, volume, **body)
        spec = {"storageClassName": class_name, "volumeMode": mode, "volumeName": volume}
        claim = await kube.claim(name, spec=spec, bound=True)
        self.ledger.protect(uid(claim))
        return claim

    async def snapshot(self, kube, name, of):
        spec = {"source": {"persistentVolumeClaimName": of}, "volumeSnapshotClassName": SNAPSHOT_CLASS}
        return await kube.create(VolumeSnapshot, name, spec=spec)

    async def begin_binding(self, kube, name):
        """The first of the two writes that bind a snapshot to the content of its name. The second is to its status."""
        reference = {"volumeSnapshotRef": {"uid": uid(await kube.until(VolumeSnapshot, name))}}
        for kind, patch in ((VolumeSnapshot, {}), (VolumeSnapshotContent, {"spec": reference})):
            await kube.patch(kind, name, {"metadata": {"finalizers": [_PROTECTION]}, **patch})

    async def spare_volume(self, class_name):
        """One that an admin has made ahead, or has freed for another use."""
        kube, name = self._volumes.kube, unique("spare")
        await kube.create(PersistentVolume, name, **self._volume(name, class_name, "Filesystem", "10Gi"))
        return await kube.set_status(PersistentVolume, name, phase="Available")

    def _volume(self, name, class_name, mode, size, **more):
        spec = {"storageClassName": class_name, "volumeMode": mode, "capacity": {"storage": size}}
        spec |= {"accessModes": ["ReadWriteOnce"], "csi": {"driver": self.name, "volumeHandle": name}, **more}
        return {"metadata": {"name": name, "labels": {_DRIVER: self.name}}, "spec": spec}

    def running(self, *only):
        return self._volumes.kube.running(*(each for each in self.controllers() if not only or each.name in only))

    def controllers(self):
        controller = partial(Controller, when=lambda item: item.namespace in self._namespaces)
        on_node, sources = Watch(Pod, lambda _, pod: claims_of(pod)), via(_by_awaited)
        for_claims = [on_node, Watch(Claim, sources), Watch(VolumeSnapshot, sources), Watch(PersistentVolume, _holder)]
        for_snapshots = [Watch(VolumeSnapshotContent, via(_by_content)), Watch(Claim, lambda _, it: _awaited(it))]
        held = Watch(Claim, lambda cache, it: cache.lookup(_by_holder, it.metadata.uid), on=lambda _: None)
        reads = [StorageClass, PersistentVolume]
        return [
            controller(Claim, self._provision, name="provisioner", watches=for_claims, reads=reads),
            controller(Claim, self._resize, name="resizer", watches=[on_node], reads=reads),
            controller(VolumeSnapshot, self._snapshot, name="snapshotter", watches=for_snapshots),
            Controller(VolumeSnapshotContent, self._release, name="sidecar"),
            Controller(PersistentVolume, self._reclaim, name="reclaimer", watches=[held]),
        ]

    def _served(self, cache, key):
        """The claim and its class, if they are this driver's."""
        claim = cache.get(Claim, key) if key.namespace in self._namespaces else None
        storage_class = claim and cache.get(StorageClass, Key("", claim.spec.storage_class_name or ""))
        ours = storage_class and storage_class.provisioner == self.name and not claim.terminating
        return (claim, storage_class) if ours else (None, None)

    async def _provision(self, context, key):
        cache, client = context.cache, context.client
        claim, storage_class = self._served(cache, key)
        if not claim or claim.status.phase == "Lost":
            return
        if claim.bound:
            await self._notice_loss(context, claim)
            return
        reserved = cache.lookup(_by_holder, claim.metadata.uid)  # The binder waits for no consumer then.
        if storage_class.waits_for_consumer and names.SELECTED_NODE not in claim.annotations and not reserved:
            if not cache.lookup(by_mounted_claim, key):
                return
            claim = await client.patch(claim, {"metadata": {"annotations": {names.SELECTED_NODE: "node"}}})
        if not claim.spec.volume_name:
            if not (name := await self._volume_for(context, claim)):
                return
            asked = {"annotations": {"volume.kubernetes.io/storage-provisioner": self.name}}
            claim = await client.patch(claim, {"metadata": asked, "spec": {"volumeName": name}})
        if not (volume := await client.get(PersistentVolume, Key("", claim.spec.volume_name))):
            return  # The claim has gone too.
        # The data goes with the volume, when a populator hands that to another claim.
        disk = self._disks.setdefault(volume.name, self.ledger.disks[claim.metadata.uid])
        self.ledger.disks[claim.metadata.uid] = disk
        disk.size = disk.size or quantity.to_bytes(volume.spec.capacity["storage"])
        status = {"phase": "Bound", "capacity": volume.spec.capacity}
        await client.patch(claim, {"status": status}, subresource="status")

    async def _notice_loss(self, context, claim):
        volume = context.cache.get(PersistentVolume, Key("", claim.spec.volume_name))
        if volume and volume.spec.claim_ref and volume.spec.claim_ref.uid not in ("", claim.metadata.uid):
            await context.client.patch(claim, {"status": {"phase": "Lost"}}, subresource="status")

    async def _volume_for(self, context, claim):
        """The binder prefers a volume that is there, and pays no heed to `dataSource`."""
        cache, client, class_name = context.cache, context.client, claim.spec.storage_class_name
        holder = {"claimRef": {**claim.key._asdict(), "uid": claim.metadata.uid}}
        for key in cache.lookup(_by_holder, claim.metadata.uid):
            return key.name
        for spare in (cache.get(PersistentVolume, key) for key in cache.lookup(_by_holder, None)):
            if (spare.spec.storage_class_name, spare.spec.volume_mode) == (class_name, _mode(claim)):
                chosen = {"annotations": {"pv.kubernetes.io/bound-by-controller": "yes"}}
                spare = await client.patch(spare, {"metadata": chosen, "spec": holder})
                return (await client.patch(spare, {"status": {"phase": "Bound"}}, subresource="status")).name
        if populator_request(claim):
            return None
        if (name := f"pvc-{claim.metadata.uid}") in self._disks:
            return name  # The caches are behind. Its disk must not be filled a second time.
        if claim.spec.data_source:
            if not (found := await self._source_of(client, claim)):
                return None
            data, size, mode = found
            if size > claim.spec.requested_bytes:
                return None
            if (size, mode) != (claim.spec.requested_bytes, _mode(claim)):
                self.ledger.violations.add(f"Claim {claim.key} does not match its source of {size} bytes, {mode}")
            self.ledger.fill(claim, data)
        size = str(claim.spec.requested_bytes)
        return (
            await client.create(PersistentVolume, self._volume(name, class_name, _mode(claim), size, **holder))
        ).name

    async def _source_of(self, client, claim):
        """Its data, size and mode; None for as long as the provisioner or the driver would refuse it."""
        key, of_claim = Key(claim.namespace, claim.spec.data_source.name), not claim.spec.data_source.api_group
        source = await client.get(Claim if of_claim else VolumeSnapshot, key)
        if not source or source.terminating or not (source.bound if of_claim else source.status.ready_to_use):
            return None
        if of_claim:
            if source.spec.volume_name and await _driver_of(client, source) != self.name:
                return None
            return self.ledger.data(source.metadata.uid), source.spec.requested_bytes, _mode(source)
        content = await client.get(VolumeSnapshotContent, _content_key(source))
        if not _is_bound_to(content, source) or content.status.snapshot_handle not in self.snapshots:
            return None
        return *self.snapshots[content.status.snapshot_handle], content.spec.source_volume_mode

    async def _resize(self, context, key):
        claim, _ = self._served(context.cache, key)
        if not (claim and claim.bound and claim.capacity_bytes < claim.spec.requested_bytes):
            return
        if claim.spec.block or context.cache.lookup(by_mounted_claim, key):
            self.ledger.disks[claim.metadata.uid].size = claim.spec.requested_bytes
            status = {"capacity": claim.spec.resources.requests, "conditions": None}
            if volume := context.cache.get(PersistentVolume, Key("", claim.spec.volume_name)):
                await context.client.patch(volume, {"spec": {"capacity": claim.spec.resources.requests}})
        else:
            status = {"conditions": _RESIZE_PENDING}
        await context.client.patch(claim, {"status": status}, subresource="status")

    async def _reclaim(self, context, key):
        volume = context.cache.get(PersistentVolume, key)
        if volume and volume.labels.get(_DRIVER) == self.name and (holder := volume.spec.claim_ref) and holder.uid:
            claim = await context.client.get(Claim, Key(holder.namespace, holder.name))
            if not (claim and claim.metadata.uid == holder.uid):
                await context.client.delete(volume, if_unchanged=True)

    async def _snapshot(self, context, key):
        client = context.client
        if not (snapshot := context.cache.get(VolumeSnapshot, key)) or key.namespace not in self._namespaces:
            return
        if snapshot.terminating:
            await self._let_go(context, snapshot)
            return
        if not snapshot.metadata.finalizers:
            snapshot = await client.patch(snapshot, {"metadata": {"finalizers": [_PROTECTION]}})
        content = await client.get(VolumeSnapshotContent, _content_key(snapshot))
        replaced = snapshot.spec.source.volume_snapshot_content_name and not _is_bound_to(content, snapshot)
        if (replaced or not snapshot.status.ready_to_use) and (content := await self._content_for(client, snapshot)):
            size = quantity.from_bytes(content.status.restore_size)
            status = {"boundVolumeSnapshotContentName": content.name, "readyToUse": True, "restoreSize": size}
            await client.patch(snapshot, {"status": {**status, "error": None}})

    async def _content_for(self, client, snapshot):
        key, source = _content_key(snapshot), snapshot.spec.source
        reference = {**snapshot.key._asdict(), "uid": snapshot.metadata.uid}
        if not (found := await client.get_json(VolumeSnapshotContent.kind, key)):
            if source.volume_snapshot_content_name:
                return None
            claim = await client.get(Claim, Key(snapshot.namespace, source.persistent_volume_claim_name))
            if not (claim and claim.bound) or claim.terminating:
                return None
            if claim.spec.volume_name and await _driver_of(client, claim) != self.name:
                return None
            self.snapshots[key.name] = self.ledger.data(claim.metadata.uid), claim.capacity_bytes
            spec = {"driver": self.name, "deletionPolicy": "Delete", "sourceVolumeMode": _mode(claim)}
            spec["volumeSnapshotClassName"] = snapshot.spec.volume_snapshot_class_name
            body = {"metadata": {"name": key.name}, "spec": {**spec, "volumeSnapshotRef": reference}}
            return await client.create(VolumeSnapshotContent, self._made_ready(body, key.name))
        if found["spec"]["volumeSnapshotRef"] == reference:
            return await client.get(VolumeSnapshotContent, key)
        handle = found["spec"]["source"]["snapshotHandle"]
        unclaimed = found["spec"]["volumeSnapshotRef"] == snapshot.key._asdict()
        if not unclaimed or found["spec"]["driver"] != self.name or handle not in self.snapshots:
            return None
        class_name = found["spec"].get("volumeSnapshotClassName")
        if class_name and not await client.get(VolumeSnapshotClass, Key("", class_name)):
            return None
        found["spec"]["volumeSnapshotRef"] = reference
        return await client.replace(VolumeSnapshotContent, self._made_ready(found, handle))

    def _made_ready(self, content, handle):
        status = {"snapshotHandle": handle, "readyToUse": True, "restoreSize": self.snapshots[handle][1]}
        return {**content, "metadata": {**content["metadata"], "finalizers": [_PROTECTION]}, "status": status}

    async def _let_go(self, context, snapshot):
        """A snapshot stays for as long as a claim waits for it. A content made ahead is found only by its status."""
        client = context.client
        known = snapshot.spec.source.persistent_volume_claim_name or snapshot.status.bound_volume_snapshot_content_name
        content = await client.get(VolumeSnapshotContent, _content_key(snapshot)) if known else None
        if _is_bound_to(content, snapshot):
            if context.cache.lookup(_by_awaited, snapshot.key):
                return
            await client.patch(content, {"metadata": {"annotations": {_BEING_DELETED: "yes"}}})
            if content.spec.deletion_policy == "Delete":
                await client.delete(content)
        await client.patch(snapshot, {"metadata": {"finalizers": None}})

    async def _release(self, context, key):
        content = context.cache.get(VolumeSnapshotContent, key)
        if content and content.terminating and _BEING_DELETED in content.annotations:
            if content.spec.deletion_policy == "Delete":
                self.snapshots.pop(content.status.snapshot_handle, None)
            await context.client.patch(content, {"metadata": {"finalizers": None}})


@asynccontextmanager
async def open_driver(volumes, ledger, namespaces, *, populators=False):
    if not populators:
        volumes.default_annotations[names.USE_POPULATOR] = "false"
    driver, client = Driver(volumes, ledger, namespaces), volumes.kube.client
    await volumes.cluster_wide.install(*SNAPSHOTS, VolumeSnapshotClass)
    await volumes.cluster_wide.create(CSIDriver, driver.name, spec={})
    await volumes.kube.create(VolumeSnapshotClass, SNAPSHOT_CLASS, driver=driver.name)
    try:
        yield driver
    finally:
        await client.request(
            "DELETE", PersistentVolume.kind.path(), query={"labelSelector": f"{_DRIVER}={driver.name}"}
        )
        for item in [each for kind in SNAPSHOTS for each in await client.list(kind, "")]:  # Or their CRDs would stay.
            await client.patch(item, {"metadata": {"finalizers": None}})
