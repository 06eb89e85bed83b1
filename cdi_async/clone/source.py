"""Finds a clone's source, and checks that it is authorized, complete and not being written."""

from typing import Any

from cdi_async.api import names
from cdi_async.api.conditions import Reason
from cdi_async.api.datasource import DataSource
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim, PersistentVolume, VolumeSnapshot, VolumeSnapshotContent
from cdi_async.clone import authorization
from cdi_async.clone.context import Clone, invalid
from cdi_async.clone.request import CloneSource, named_by
from cdi_async.runtime import Client, Context, Key, Resource, find_condition
from cdi_async.storage.requests import has_failed, is_unfinished
from cdi_async.transfer.blockers import BlockedError
from cdi_async.transfer.claim_users import in_use_message, may_write, users_of
from cdi_async.transfer.context import WorkerContext

NOT_READY = "CloneSourceNotReady"

_PROVISIONER_KEYS = {"volume.kubernetes.io/storage-provisioner", "volume.beta.kubernetes.io/storage-provisioner"}
_BOUND_BY_CONTROLLER = "pv.kubernetes.io/bound-by-controller"


async def find(clone: Clone[Any]) -> Claim | VolumeSnapshot:
    """Resolve, authorize and pin the source. Authorization comes first, so that a denied user learns nothing."""
    if not await verify_pin(clone):
        await clone.delete_temporary_objects()
        await clone.annotate({names.CLONE_SOURCE: None, names.CLONE_SOURCE_SIGNATURE: None})
    source, reference = clone.request.source, clone.request.data_source
    token = await clone.authorize(source) if source else None
    if reference and not (source and _cached(clone, source)):  # A pinned source that has gone is of no more use.
        source = await _resolve(clone, reference)
        token = await clone.authorize(source)
    assert source
    if not (found := _cached(clone, source)):
        raise BlockedError(missing(source), watched=True)
    labelled: list[Resource | None] = [clone.context.cache.get(DataSource, reference) if reference else None, found]
    defaults = (_instance_type(each) for each in (clone.owner, *labelled) if each)
    signature = token.signature(clone.request, source) if token and not clone.request.on_behalf_of else None
    pin = {names.CLONE_SOURCE: str(source), names.CLONE_SOURCE_SIGNATURE: signature}
    await clone.annotate(pin, next(filter(None, defaults), None))
    return found


async def verify_pin(clone: Clone[Any]) -> bool:
    """Check and sign the pin. False if nothing shows that a DataSource in another namespace named that source."""
    client, request = clone.context.client, clone.request
    source, reference = request.source, request.data_source
    if not (source and reference) or reference.namespace == request.target.namespace:
        return True  # Whoever can write the pin can write the DataSource too.
    try:
        token = await authorization.read_token(client, request, clone.context.settings.namespace)
    except BlockedError:
        return True  # The pin grants nothing, and `authorization.require` reports the bad token.
    if token.proves(request, source):
        return True
    if not await authorization.data_source_names(client, request, source):
        return False
    await clone.annotate({names.CLONE_SOURCE_SIGNATURE: token.signature(request, source)})
    return True


async def _resolve(clone: Clone[Any], reference: Key) -> CloneSource:
    request = clone.request
    data_source = clone.context.cache.get(DataSource, reference)
    ready = data_source and find_condition(data_source.status.conditions, "Ready")
    if data_source and ready and ready.holds and (source := named_by(data_source.status.source, reference.namespace)):
        return source
    if reference.namespace != request.target.namespace:
        await authorization.read_token(clone.context.client, request, clone.context.settings.namespace)
    if not data_source:
        message = f"DataSource {reference} does not exist. Create it, and the clone starts by itself."
        raise BlockedError(Reason("DataSourceNotFound", message), watched=True)
    if ready and ready.reason == "NotFound" and (lost := _named_now(clone, data_source)) and not _cached(clone, lost):
        raise BlockedError(missing(lost), watched=True)
    cause = f": {ready.message}" if ready and ready.message else ""
    message = f"DataSource {reference} is not ready{cause}. The clone starts by itself when it is."
    raise BlockedError(Reason("DataSourceNotReady", message), watched=True)


def _named_now(clone: Clone[Any], data_source: DataSource) -> CloneSource | None:
    """What a DataSource's spec leads to, whether or not that exists."""
    source, namespace = data_source.spec.source, data_source.namespace
    if source.data_source and (other := clone.context.cache.get(DataSource, Key(namespace, source.data_source.name))):
        source = other.spec.source
    return named_by(source, namespace)


def _cached(clone: Clone[Any], source: CloneSource) -> Claim | VolumeSnapshot | None:
    cache = clone.context.cache
    return cache.get(VolumeSnapshot, source.key) if source.snapshot else cache.get(Claim, source.key)


def _instance_type(item: Resource) -> dict[str, str]:
    return {key: item.labels[key] for key in names.INSTANCETYPE_LABELS if key in item.labels}


def missing(source: CloneSource) -> Reason:
    message = f"The source {source.kind} {source.key.name} doesn't exist in namespace {source.key.namespace}."
    return Reason("CloneWithoutSource", f"{message} Create it, and the clone starts by itself.")


def requester(clone: Clone[Any]) -> str:
    """What the user created to ask for the clone, as a message names it."""
    owner = (clone.request.on_behalf_of or clone.request).owner
    return "DataVolume" if isinstance(owner, DataVolume) else "PVC"


def check_content_type(clone: Clone[Any], source: Claim | VolumeSnapshot) -> None:
    ours = clone.request.content_type
    unstated = "kubevirt" if isinstance(source, Claim) else ours
    if (theirs := source.annotations.get(names.CONTENT_TYPE) or unstated) != ours:
        raise invalid(
            f"Source contentType ({theirs:.40}) and target contentType ({ours}) do not match. "
            f"Create the {requester(clone)} anew with the source's."
        )


async def require_readable(context: WorkerContext, source: Claim) -> None:
    """Raise `BlockedError` unless the source is complete and has no writer. Cache DataVolumes and WORKER_PODS."""
    if (has_failed(source) or source.status.phase == "Lost") and not source.terminating:
        cause = "filling it has failed for good" if has_failed(source) else "its volume is lost"
        remedy = "Create the source anew, and the clone starts by itself."
        raise BlockedError(Reason(NOT_READY, f"The source pvc {source.key} cannot be cloned: {cause}. {remedy}"))
    if cause := _unready(context, source):
        message = f"The source pvc {source.key} is not ready: {cause}. The clone starts by itself when it is."
        raise BlockedError(Reason(NOT_READY, message))
    await require_unmodified(context, source)


def _unready(context: Context, source: Claim) -> str:
    volume = context.cache.get(DataVolume, source.key)
    if source.terminating:
        return "it is being deleted"
    if names.TEMPORARY_FOR in source.annotations:  # A restored snapshot, which may wait for the pod that reads it.
        return ""
    if source.controller and source.controller.kind == DataVolume.kind.name:
        phase = volume.status.phase if volume and volume.controls(source) else ""
        if phase != "Succeeded":
            return f"its DataVolume is in phase {phase or 'Pending'}"
    elif is_unfinished(source):
        return "it is still being filled"
    return "" if source.bound else "it is not bound"


async def require_unmodified(context: WorkerContext, source: Claim) -> None:
    """Raise `BlockedError` if a pod may write to the source, or if it is a restored snapshot without the data."""
    if source.bound and names.TEMPORARY_FOR in source.annotations:
        await require_provisioned(context.client, source)
    for pod in await users_of(context, source):
        if may_write(pod, source):
            raise BlockedError(Reason("CloneSourceInUse", in_use_message(pod, source)))


async def require_provisioned(client: Client, claim: Claim) -> None:
    """Raise `BlockedError` if the claim was bound to an existing volume, which ignores its `dataSource`."""
    volume = await client.get(PersistentVolume, Key("", claim.spec.volume_name))
    if not (volume and _PROVISIONER_KEYS & claim.annotations.keys()) or _BOUND_BY_CONTROLLER in volume.annotations:
        remedy = "It is made anew once it has gone." if claim.terminating else "Delete that PVC, and it is made anew."
        message = (
            f"PVC {claim.key} was bound to PersistentVolume {claim.spec.volume_name}, which existed already and does "
            f"not hold the source's data. {remedy}"
        )
        raise BlockedError(Reason("ErrVolumeNotCloned", message))


async def driver_of(clone: Clone[Any], claim: Claim) -> str:
    """The CSI driver of a claim's class. Empty if its volume has another: a static one can name any class."""
    storage_class, name = clone.storage.storage_class(claim.spec.storage_class_name), claim.spec.volume_name
    if not storage_class:
        return ""
    volume = await clone.context.client.get_json(PersistentVolume.kind, Key("", name)) if name else None
    foreign = volume and volume["spec"].get("csi", {}).get("driver") != storage_class.provisioner
    return "" if foreign else storage_class.provisioner


async def ready_content(clone: Clone[Any], snapshot: VolumeSnapshot) -> VolumeSnapshotContent:
    if content := await content_of(clone, snapshot):
        return content
    if error := snapshot.status.error:
        raise invalid(f"The source snapshot {snapshot.key} has an error: {error.message:.500}")
    cause = ": it is being deleted" if snapshot.terminating else ""
    message = f"The source snapshot {snapshot.key} is not ready to use{cause}. The clone starts by itself when it is."
    raise BlockedError(Reason(NOT_READY, message))


async def content_of(clone: Clone[Any], snapshot: VolumeSnapshot) -> VolumeSnapshotContent | None:
    """The snapshot's VolumeSnapshotContent, or None until it can be restored."""
    if not snapshot.status.ready_to_use or snapshot.terminating:
        return None
    key = Key("", snapshot.status.bound_volume_snapshot_content_name)
    content = await clone.context.client.get(VolumeSnapshotContent, key)
    # Anyone can name another's content in their own snapshot, so the content must point back.
    bound = content and content.spec.volume_snapshot_ref.uid == snapshot.metadata.uid
    return content if content and bound and content.status.snapshot_handle else None
