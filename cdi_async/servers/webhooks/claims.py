"""Completes a PersistentVolumeClaim labelled applyStorageProfile, by the rules of a DataVolume's `storage`."""

import copy
import time
from collections.abc import Sequence

import anyio
from msgspec.structs import replace

from cdi_async.api import names, quantity
from cdi_async.api.cdiconfig import CDIConfig
from cdi_async.api.populators import VolumeCloneSource
from cdi_async.api.storage import Claim, ClaimSpec, PersistentVolume, StorageClass, VolumeSnapshot
from cdi_async.api.storageprofile import ClaimPropertySet, StorageProfile, StorageProfileStatus
from cdi_async.runtime import AdmissionRequest, Client, Json, Key, ObjectMeta, Verdict
from cdi_async.servers.webhooks.context import Context
from cdi_async.storage import rendering
from cdi_async.storage.config import CONFIG_KEY, Config
from cdi_async.storage.requests import Request, populator_request

PROFILE_WAIT_SECONDS = 3.0  # The cluster gives the webhook 10.
_SMALLEST_DISK = 1 << 20  # KubeVirt refuses any less.
_LEGACY_CLASS = "volume.beta.kubernetes.io/storage-class"
_ASSUMED = StorageProfileStatus(
    claim_property_sets=(*rendering.SAFE_MODES, ClaimPropertySet(access_modes=("ReadWriteOnce",), volume_mode="Block"))
)


async def complete_claim(request: AdmissionRequest[Claim], context: Context) -> Verdict:
    claim, client = request.object, context.client
    labelled = claim.labels.get(names.APPLY_STORAGE_PROFILE_LABEL) == "true"
    # A DataVolume's claim inherits the label, but has been rendered already.
    if request.operation != "CREATE" or not labelled or names.CREATED_FOR_DATA_VOLUME in claim.annotations:
        return request.allow()
    config = Config.of(await client.get(CDIConfig, CONFIG_KEY))
    if config.spec.webhook_pvc_rendering == "Disabled":
        return request.allow()

    body, archive = copy.deepcopy(request.raw or {}), claim.annotations.get(names.CONTENT_TYPE) == "archive"
    classes = await client.list(StorageClass)
    spec = replace(claim.spec, storage_class_name=_class_name(claim, body, classes, archive=archive))
    profiles, volumes, warnings = [], [], []
    if name := next((each.name for each in classes if each.name == spec.storage_class_name), None):
        profile = await _awaited_profile(client, name)
        if not rendering.is_filled_in(profile):
            profile = replace(profile, status=_ASSUMED)
            warnings.append(f"StorageProfile {name} is not filled in yet, so safe defaults stood in for it.")
        elif not (spec.access_modes or rendering.known_modes(profile)):
            warnings.append(f"StorageProfile {name} has no claimPropertySets, so ReadWriteOnce was assumed.")
        profiles.append(profile)
    elif not spec.access_modes or spec.volume_mode == "FromStorageProfile":
        volumes = await client.list(PersistentVolume)
    storage = rendering.Storage(classes, profiles, volumes, config)

    if populator_request(claim) is Request.CLONE:  # Its size is like the source's, which includes the overhead.
        completed = rendering.with_modes(spec, storage, archive=archive)
        size = completed.requested_bytes or await _size_of_source(client, claim, completed, storage)
        _fill(body, rendering.render(rendering.with_size(completed, size), storage, archive=archive, inflate=False))
        return request.replace(body, *warnings)
    if 0 < spec.requested_bytes < _SMALLEST_DISK:
        raise rendering.RenderingError("The storage size should be at least 1MiB. Check its unit: 1Gi, not 1 or 1m.")
    # Strict drivers restore a snapshot only at its own size; and a missing size is for the cluster to refuse.
    complete = rendering.with_modes if _restores_snapshot(spec) or spec.requested_bytes <= 0 else rendering.render
    _fill(body, complete(spec, storage, archive=archive))
    return request.replace(body, *warnings)


def _class_name(claim: Claim, body: Json, classes: Sequence[StorageClass], *, archive: bool) -> str | None:
    """The class to use. The default for virtual machines replaces the one that Kubernetes has filled in."""
    spec, general = claim.spec, rendering.default_class(classes, archive=True)
    given = claim.annotations.get(_LEGACY_CLASS, spec.storage_class_name)
    writers = [entry.get("fieldsV1", {}).get("f:spec", {}) for entry in body["metadata"].get("managedFields", ())]
    defaulted = writers and not any("f:storageClassName" in fields for fields in writers)
    tied = spec.volume_name or spec.data_source or spec.data_source_ref or _LEGACY_CLASS in claim.annotations
    if given is None or (general and given == general.name and defaulted and not tied):
        preferred = rendering.default_class(classes, archive=archive)
        return preferred.name if preferred else None
    return given


async def _awaited_profile(client: Client, name: str) -> StorageProfile:
    """Wait briefly for the profile: a class and a claim are often applied together."""
    deadline = time.monotonic() + PROFILE_WAIT_SECONDS
    while True:
        profile = await client.get(StorageProfile, Key("", name)) or StorageProfile(metadata=ObjectMeta(name=name))
        if rendering.is_filled_in(profile) or time.monotonic() >= deadline:
            return profile
        await anyio.sleep(0.1)


async def _size_of_source(client: Client, claim: Claim, spec: ClaimSpec, storage: rendering.Storage) -> int:
    """The size for a VolumeCloneSource's target that has none. Only the claim's own namespace is read."""

    def unknown(cause: str) -> rendering.RenderingError:
        return rendering.RenderingError(f"cannot detect the required pvc size: {cause}. Give the PVC a size.")

    assert spec.data_source_ref
    if claim.annotations.get(names.DATA_SOURCE_NAMESPACE, claim.namespace) != claim.namespace:
        raise unknown("the source is in another namespace")
    if not (clone_source := await client.get(VolumeCloneSource, Key(claim.namespace, spec.data_source_ref.name))):
        raise unknown(f"VolumeCloneSource {spec.data_source_ref.name} does not exist")
    named = clone_source.spec.source
    key = Key(claim.namespace, named.name)
    if named.kind == VolumeSnapshot.kind.name:
        if not (snapshot := await client.get(VolumeSnapshot, key)):
            raise unknown(f"the source snapshot {key} does not exist")
        if not (size := quantity.to_bytes(snapshot.status.restore_size)):
            raise unknown(f"the source snapshot {key} has no restoreSize")
        return size
    if not (source := await client.get(Claim, key)):
        raise unknown(f"the source pvc {key} does not exist")
    if (source.spec.storage_class_name, source.spec.block) == (spec.storage_class_name, spec.block):
        return source.spec.requested_bytes
    capacity = max(source.capacity_bytes, source.spec.requested_bytes)
    return rendering.claim_size(capacity, spec, storage, inflate=source.spec.block)  # A device is all disk.


def _restores_snapshot(spec: ClaimSpec) -> bool:
    snapshot = (VolumeSnapshot.kind.group, VolumeSnapshot.kind.name)
    return any(each and (each.api_group, each.kind) == snapshot for each in (spec.data_source, spec.data_source_ref))


def _fill(body: Json, rendered: ClaimSpec) -> None:
    """Copy the rendered fields into `body`, which may have others that our type lacks."""
    spec = body.setdefault("spec", {})
    spec |= {"accessModes": list(rendered.access_modes), "volumeMode": rendered.volume_mode or "Filesystem"}
    if rendered.storage_class_name is not None:
        spec["storageClassName"] = rendered.storage_class_name
    if rendered.resources.requests:
        spec["resources"]["requests"] = rendered.resources.requests
