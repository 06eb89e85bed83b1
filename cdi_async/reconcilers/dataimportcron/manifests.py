"""What a cron creates: its poller, its DataSource, and each import's DataVolume and snapshot."""

from datetime import UTC, datetime

from msgspec.structs import replace

from cdi_async.api import names
from cdi_async.api.dataimportcron import CurrentImport, DataImportCron
from cdi_async.api.datavolume import DataVolumeSource
from cdi_async.api.storage import Claim
from cdi_async.protocol import jobs
from cdi_async.reconcilers.dataimportcron.imports import Placement
from cdi_async.runtime import Json, Resource
from cdi_async.storage import import_source, object_names
from cdi_async.storage.config import Config
from cdi_async.storage.labels import inheritable
from cdi_async.storage.receipt import receipt_of
from cdi_async.transfer import node_pull
from cdi_async.transfer.pod import Container, PodPlan
from cdi_async.transfer.source_access import access


def source_of(cron: DataImportCron) -> DataVolumeSource:
    return cron.spec.template.spec.source or DataVolumeSource()


def claim_annotations(cron: DataImportCron) -> dict[str, str]:
    """The annotations that an import's claim will have, so that a poll goes the same way as the import."""
    template = cron.spec.template
    pod = {
        names.POD_PRIORITY_CLASS: template.spec.priority_class_name,
        names.POD_SERVICE_ACCOUNT: template.spec.service_account_name,
    }
    given = {key: value for key, value in pod.items() if value}
    return {**template.metadata.annotations, **given, **import_source.import_annotations(source_of(cron))}


def pulled_by_node(cron: DataImportCron) -> bool:
    return import_source.origin_kind(claim_annotations(cron)) == "node"


def image_stream(cron: DataImportCron) -> str:
    registry = source_of(cron).registry
    return registry.image_stream if registry else ""


def spec_hashes(cron: DataImportCron) -> dict[str, str]:
    """The annotations that tell which spec a poller was started for."""
    return _picked(cron, names.CRON_SCHEDULE, names.CRON_TEMPLATE)


def _picked(item: Resource, *keys: str) -> dict[str, str]:
    return {key: item.annotations[key] for key in keys if key in item.annotations}


def poll_seconds(cron: DataImportCron) -> int:
    """The deadline of a poll. A node learns the digest only by pulling the whole image."""
    return 3600 if pulled_by_node(cron) else 300


def poller_name(cron: DataImportCron) -> str:
    return object_names.poller_pod(cron.name, cron.metadata.uid)


def poller(cron: DataImportCron, poll_id: str, authorities: str | None, config: Config) -> PodPlan:
    annotations, pulled = claim_annotations(cron), pulled_by_node(cron)
    if pulled:
        container = Container(
            name=names.POLLER_ROLE,
            image=node_pull.image_of(annotations),
            command=(node_pull.BUSYBOX, "true"),
            mounts=(node_pull.SHARED,),
            extra={"imagePullPolicy": "Always"},
        )
    else:
        origin, mounts, environment = access(annotations, config, authorities)
        container = Container(
            name=names.POLLER_ROLE,
            command=("cdi-async", "worker", "poll"),
            job=jobs.PollJob(origin=origin, checksum_url=cron.annotations.get(names.CHECKSUM_URL, "").strip()),
            mounts=mounts,
            environment=environment,
        )
    return PodPlan(
        role=names.POLLER_ROLE,
        containers=(container,),
        init_containers=(node_pull.INSTALL_BUSYBOX,) if pulled else (),
        labels={names.CRON_LABEL: cron.name},
        annotations={names.POLL_ID: poll_id, **spec_hashes(cron)},
        node_selector=node_pull.node_selector(annotations) if pulled else {},
        extra={"activeDeadlineSeconds": poll_seconds(cron)},
    )


def as_pod_owner(cron: DataImportCron) -> DataImportCron:
    """The cron with the labels and annotations of an import's claim, which its poller inherits as an importer would."""
    labels, annotations = cron.spec.template.metadata.labels, claim_annotations(cron)
    return replace(cron, metadata=replace(cron.metadata, labels=labels, annotations=annotations))


def managed_labels(cron: DataImportCron) -> dict[str, str | None]:
    """The labels of everything that a cron manages. A value of None removes that label."""
    cleanup = "true" if cron.spec.retention_policy == "None" else None
    return {**inheritable(cron.labels), names.CRON_LABEL: cron.name, names.CRON_CLEANUP_LABEL: cleanup}


def last_use(now: datetime) -> dict[str, str]:
    """The last-use annotation. It orders imports, so it has microseconds."""
    return {names.LAST_USE: f"{now.astimezone(UTC):%Y-%m-%dT%H:%M:%S.%fZ}"}


def _metadata(cron: DataImportCron, name: str, labels: dict[str, str], annotations: dict[str, str]) -> Json:
    merged = {**names.CONTROLLER_LABELS, **labels, **managed_labels(cron)}
    present = {key: value for key, value in merged.items() if value is not None}
    return {"name": name, "namespace": cron.namespace, "labels": present, "annotations": annotations}


def data_source(cron: DataImportCron) -> Json:
    return {"metadata": _metadata(cron, cron.spec.managed_data_source, {}, {}), "spec": {"source": {}}}


def data_volume(cron: DataImportCron, current: CurrentImport, placement: Placement, now: datetime) -> Json:
    template = cron.spec.template
    source, pin = _pinned(cron, current.digest)
    spec = replace(template.spec, source=source)
    if spec.storage and not spec.storage.access_modes and placement.read_write_once:
        spec = replace(spec, storage=replace(spec.storage, access_modes=("ReadWriteOnce",)))
    if spec.pvc and spec.pvc.storage_class_name is None:  # Kubernetes does not know the default for virtual machines.
        spec = replace(spec, pvc=replace(spec.pvc, storage_class_name=placement.storage_class))
    annotations = {**template.metadata.annotations, names.BIND_IMMEDIATELY: "true", **last_use(now), **pin}
    annotations |= {names.RESTRICTED_PINS: "true", **_picked(cron, names.RETAIN_POD, names.CRON_DISK)}
    return {"metadata": _metadata(cron, current.data_volume_name, template.metadata.labels, annotations), "spec": spec}


def _pinned(cron: DataImportCron, digest: str) -> tuple[DataVolumeSource, dict[str, str]]:
    """The source and annotations that fetch this version or nothing."""
    source = source_of(cron)
    if registry := source.registry:
        if registry.image_stream and (reference := cron.annotations.get(names.IMAGE_STREAM_REFERENCE)):
            registry = replace(registry, image_stream="", url=f"docker://{reference}")
        field = "image_stream" if registry.image_stream else "url"
        path, slash, image = getattr(registry, field).strip().partition("@")[0].rpartition("/")
        pinned = {field: f"{path}{slash}{image.partition(':')[0]}@{digest}"}
        return replace(source, registry=replace(registry, **pinned)), {}
    polled = cron.annotations if cron.annotations.get(names.POLLED_DIGEST) == digest else {}
    if http := source.http:
        by_hand = not polled and digest.startswith("sha256:")  # Then it can only be the file's own.
        checksum = digest if by_hand else polled.get(names.SOURCE_CHECKSUM, http.checksum)
        source = replace(source, http=replace(http, checksum=checksum))
    return source, {key: polled[key] for key in (names.IMPORT_VALIDATOR,) if key in polled}


def snapshot(cron: DataImportCron, claim: Claim, placement: Placement, now: datetime) -> Json:
    size = cron.spec.template.spec.claim.resources.requests.get("storage") or claim.spec.resources.requests["storage"]
    annotations = {
        names.SOURCE_VOLUME_MODE: claim.spec.volume_mode or "Filesystem",
        names.ADVISED_RESTORE_SIZE: str(size),
        names.CRON_STORAGE_CLASS: claim.spec.storage_class_name or "",
        names.RESTRICTED_PINS: "true",
        **last_use(now),
        **_picked(claim, names.CRON_DISK),
        **receipt_of(claim),
    }
    return {
        "metadata": _metadata(cron, claim.name, inheritable(claim.labels), annotations),
        "spec": {
            "source": {"persistentVolumeClaimName": claim.name},
            "volumeSnapshotClassName": placement.snapshot_class or None,
        },
    }
