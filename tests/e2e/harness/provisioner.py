"""A dynamic provisioner for the built-in cluster: `python -m tests.e2e.harness.provisioner DIRECTORY`.

It follows the rules of Kubernetes' external-provisioner, but speaks no CSI. Each volume is a loop device over a file
in DIRECTORY, offered as a `local` PersistentVolume of one node, whose kubelet mounts or maps it.
"""

import asyncio
import logging
import math
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

from cdi_async.api.storage import Claim, PersistentVolume, StorageClass
from cdi_async.runtime import AlreadyExistsError, Controller, Key, Manager
from tests.e2e.harness.cluster import run
from tests.e2e.harness.node import Node
from tests.e2e.harness.volumes import DRIVER, MIB, SELECTED_NODE, affinity_for, make_backing

ASKED_OF = "volume.kubernetes.io/storage-provisioner"
PROVISIONED_BY = "pv.kubernetes.io/provisioned-by"
CSI_SOURCES = {("", "PersistentVolumeClaim"), ("snapshot.storage.k8s.io", "VolumeSnapshot")}


async def provision(directory, context, key):
    claim = context.cache.get(Claim, key)
    if not claim or claim.annotations.get(ASKED_OF) != DRIVER or claim.spec.volume_name:
        return
    source = claim.spec.data_source_ref
    if source and (source.api_group or "", source.kind) not in CSI_SOURCES:
        return  # It is left to a populator.
    if source or claim.spec.selector:
        context.events.warning(claim, "ProvisioningFailed", "Clones, snapshots and selectors are not supported")
        return
    storage_class = await context.client.get(StorageClass, Key("", claim.spec.storage_class_name))
    node = claim.annotations.get(SELECTED_NODE)
    if storage_class.waits_for_consumer and not node:
        return
    name, mib = f"pvc-{claim.metadata.uid}", math.ceil(claim.spec.requested_bytes / MIB)
    spec = {
        "capacity": {"storage": f"{mib}Mi"},
        "accessModes": claim.spec.access_modes,
        "volumeMode": claim.spec.volume_mode,
        "storageClassName": storage_class.name,
        "persistentVolumeReclaimPolicy": "Delete",
        "claimRef": {"namespace": claim.namespace, "name": claim.name, "uid": claim.metadata.uid},
        "local": {"path": await asyncio.to_thread(attach, directory / name, claim.spec.volume_mode, mib)},
        "nodeAffinity": affinity_for(node or Node.name),
    }
    metadata = {"name": name, "annotations": {PROVISIONED_BY: DRIVER}}
    with suppress(AlreadyExistsError):
        await context.client.create(PersistentVolume, {"metadata": metadata, "spec": spec})


async def reclaim(directory, context, key):
    volume = context.cache.get(PersistentVolume, key)
    if volume and volume.annotations.get(PROVISIONED_BY) == DRIVER and volume.status.phase == "Released":
        await asyncio.to_thread(destroy, directory / volume.name)
        await context.client.delete(volume)


def attach(backing, mode, mib):
    """The loop device of a file. Both are made on the first call."""
    if not backing.exists():
        make_backing(backing, mode, mib)
    return run("losetup", "--find", "--show", "--nooverlap", backing).stdout.strip()


def destroy(backing):
    if backing.exists():
        for device in run("losetup", "--noheadings", "--output=NAME", "--associated", backing).stdout.split():
            run("losetup", "--detach", device)
        backing.unlink()


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO)
    directory = Path(sys.argv[1])
    controllers = [
        Controller(Claim, partial(provision, directory)),
        Controller(PersistentVolume, partial(reclaim, directory)),
    ]
    asyncio.run(Manager(controllers).run())
