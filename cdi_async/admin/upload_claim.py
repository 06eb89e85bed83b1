"""The PVC that `cdi-async upload` fills: makes it, and follows its pod."""

from collections.abc import AsyncGenerator
from contextlib import suppress
from dataclasses import dataclass

import anyio
import msgspec
from msgspec.structs import replace

from cdi_async.api import names
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.populators import VolumeUploadSource
from cdi_async.api.storage import Claim, ClaimSpec, StorageClass
from cdi_async.api.storageprofile import StorageProfile
from cdi_async.errors import UserError
from cdi_async.runtime import Client, ForbiddenError, Json, Key, NotFoundError, ObjectMeta, UnreachableError
from cdi_async.storage import import_source, rendering
from cdi_async.storage.config import Config
from cdi_async.storage.requests import Request, populator_request

_POLL_SECONDS = 0.25


@dataclass(frozen=True)
class PodState:
    """What the controller has written on a claim about its upload pod, and what the claim asks of an upload."""

    ready: bool = False
    succeeded: bool = False
    restarts: str = "0"
    problem: str = ""
    digest: str = ""  # Of the file that filled the claim.
    checksum: str = ""
    member: str = ""
    verbatim: bool = False

    @classmethod
    def of(cls, claim: Claim) -> "PodState":
        annotations = claim.annotations
        causes = (
            annotations.get(f"{condition}.{part}")
            for part in ("message", "reason")
            for condition in (names.BOUND_CONDITION, names.RUNNING_CONDITION)
            if annotations.get(condition) == "false"
        )
        return cls(
            ready=annotations.get(names.POD_READY) == "true",
            succeeded=annotations.get(names.POD_PHASE) == "Succeeded",
            restarts=annotations.get(names.POD_RESTARTS, "0"),
            problem=next(filter(None, causes), ""),
            digest=annotations.get(names.SOURCE_DIGEST, ""),
            checksum=annotations.get(names.IMPORT_CHECKSUM, "").strip(),
            member=import_source.archive_member(annotations),
            verbatim=import_source.image_format(annotations) == "raw",
        )


async def _content_type(client: Client, claim: Claim) -> str:
    """A populator's target has the annotation only once it has a prime."""
    content, reference = claim.annotations.get(names.CONTENT_TYPE, ""), claim.spec.data_source_ref
    if reference and not content and populator_request(claim) is Request.UPLOAD:
        with suppress(ForbiddenError):
            if source := await client.get(VolumeUploadSource, Key(claim.namespace, reference.name)):
                return source.spec.content_type
    return content


async def awaits_upload(client: Client, key: Key, *, archive: bool, verbatim: bool) -> bool:
    """True if the target exists and waits for this upload, False if the name is free. Anything else raises."""
    if claim := await client.get(Claim, key):
        waiting = (
            names.UPLOAD_TARGET in claim.annotations or populator_request(claim) is Request.UPLOAD
        ) and not claim.terminating
        finished, content = PodState.of(claim).succeeded, await _content_type(client, claim)
        image_format = import_source.image_format(claim.annotations)
    else:
        volume = None
        with suppress(ForbiddenError):
            volume = await client.get(DataVolume, key)
        if not volume:
            return False
        waiting = bool(volume.spec.source and volume.spec.source.upload)
        finished, content = False, volume.spec.content_type
        image_format = import_source.image_format(volume.annotations)
    if finished or not waiting:
        raise UserError(f"{key} already exists and is not waiting for an upload. Choose another name, or delete it.")
    if archive != (content == "archive"):
        wanted = "a disk image: leave out --archive" if archive else "a tar archive: add --archive"
        raise UserError(f"{key} is waiting for {wanted}.")
    if verbatim and image_format != "raw":
        raise UserError(f"{key} is waiting for a disk image. Annotate its PVC with {names.IMPORT_FORMAT}=raw first.")
    return True


async def create_target(
    client: Client, key: Key, spec: ClaimSpec, config: Config, *, archive: bool, verbatim: bool, data_volume: bool
) -> int:
    """Create the claim to upload into, or a DataVolume that makes it. Returns the size that it asks for."""
    if archive and spec.block:
        raise UserError("An archive cannot be unpacked onto a Block volume. Use --volume-mode Filesystem.")
    completed = await _completed(client, key, spec, config, archive=archive)
    if not data_volume:
        await client.create(Claim, _claim_manifest(key, completed, archive=archive, verbatim=verbatim))
        return completed.requested_bytes
    storage = replace(completed, resources=spec.resources)  # The controller adds the overhead.
    wanted = {"source": {"upload": {}}, "contentType": _content(archive=archive), "storage": storage}
    await client.create(DataVolume, {"metadata": _metadata(key, verbatim=verbatim), "spec": wanted})
    return spec.requested_bytes


async def _completed(client: Client, key: Key, spec: ClaimSpec, config: Config, *, archive: bool) -> ClaimSpec:
    """`spec`, completed as a DataVolume's `storage` would be."""
    plain = replace(spec, access_modes=spec.access_modes or ("ReadWriteOnce",))
    profiles: list[StorageProfile] = []
    with suppress(ForbiddenError, NotFoundError):
        profiles = await client.list(StorageProfile)
    try:
        classes = await client.list(StorageClass)
    except ForbiddenError:
        # Anyone may read profiles, and a dry run tells which class is the default.
        classes = [StorageClass(metadata=ObjectMeta(name=profile.name)) for profile in profiles]
        path, body = Claim.kind.path(key.namespace), _claim_manifest(key, plain, archive=archive, verbatim=False)
        tried = msgspec.json.decode(await client.request("POST", path, body, query={"dryRun": "All"}), type=Claim)
        spec, plain = (replace(each, storage_class_name=tried.spec.storage_class_name) for each in (spec, plain))
    storage = rendering.Storage(classes, profiles, (), config)
    try:
        return rendering.render(spec, storage, archive=archive)
    except rendering.RenderingError:  # Nothing is known of the class: take the modes that work with any.
        return rendering.render(replace(plain, volume_mode=spec.volume_mode or "Filesystem"), storage, archive=archive)


def _content(*, archive: bool) -> str:
    return "archive" if archive else "kubevirt"


def _claim_manifest(key: Key, spec: ClaimSpec, *, archive: bool, verbatim: bool) -> Json:
    metadata = _metadata(key, verbatim=verbatim)
    metadata["annotations"] |= {names.UPLOAD_TARGET: "", names.CONTENT_TYPE: _content(archive=archive)}
    return {"metadata": metadata, "spec": spec}


def _metadata(key: Key, *, verbatim: bool) -> Json:
    annotations = {
        names.BIND_IMMEDIATELY: "",  # No virtual machine is coming to bind it.
        **({names.IMPORT_FORMAT: "raw"} if verbatim else {}),
    }
    return {"namespace": key.namespace, "name": key.name, "annotations": annotations}


async def pod_states(client: Client, key: Key) -> AsyncGenerator[PodState, None]:
    """Yield each new state of the upload pod. It waits for the claim to appear, and raises if it is deleted."""
    uid, last = "", None
    while True:
        with suppress(UnreachableError):
            claim = await client.get(Claim, key)
            if uid and (not claim or claim.terminating or claim.metadata.uid != uid):
                raise UserError(f"The PVC {key} was deleted during the upload.")
            uid = claim.metadata.uid if claim else ""
            if (state := PodState.of(claim) if claim else PodState(problem="there is no PVC yet")) != last:
                yield (last := state)
        await anyio.sleep(_POLL_SECONDS)
