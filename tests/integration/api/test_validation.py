"""Each case is a merge patch on a valid spec, in YAML, and the field and words of its refusal if it is refused."""

import re

import pytest
import yaml

from cdi_async.api.cdi import CDI
from cdi_async.api.dataimportcron import DataImportCron
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.populators import VolumeCloneSource, VolumeImportSource, VolumeUploadSource
from cdi_async.api.storageprofile import StorageProfile
from cdi_async.runtime import ApiError

SIZE = "resources.requests.storage"
VOLUME = "{source: {http: {url: 'https://example.org/a'}}, storage: {resources: {requests: {storage: 1024Mi}}}}"
CRON = f"{{schedule: '0 3 * * *', managedDataSource: fedora, template: {{spec: {VOLUME}}}}}"
PVC = "storage: null, pvc: {resources: {requests: {storage: 1Gi}}, accessModes: %s}"
IMAGEIO = "imageio: {url: 'https://e/api', secretRef: s, diskId: d, certConfigMap: c}"
POPULATOR = "{apiGroup: example.org, kind: Filler, name: a}"


def size(value):
    return f"storage: {{resources: {{requests: {{storage: {value}}}}}}}"


def source(member):
    return f"source: {{http: null, {member}}}"


NEW_VOLUMES = [
    ("", None),
    ("storage: null", "storage: .*Missing Data volume PVC"),
    ("pvc: {}", "pvc: .*Duplicate storage definition"),
    (size("null"), f"storage.{SIZE}.*Storage size is missing"),
    (
        "storage: null, pvc: {accessModes: [ReadWriteOnce]}, " + source("pvc: {namespace: a, name: b}"),
        "pvc.*PVC size is missing",
    ),
    (size("null") + ", " + source("snapshot: {namespace: a, name: b}"), None),
    (size("null") + ", source: null, sourceRef: {kind: DataSource, name: a}", None),
    (size(0), "storage.*Storage size can't be equal or less than zero"),
    (size("-1Gi"), "storage.*can't be equal or less than zero"),
    (size(1048575), "storage.*Storage size should be at least 1MiB"),
    (size("10m"), "storage.*at least 1MiB"),
    (size(1048576), None),
    *((size(wrong), "storage.resources.requests[^,]*like 10Gi or 10G$") for wrong in ("10GB", "10 Gi", "10gi")),
    (size("'1e999999'"), f"storage.{SIZE}.*should match"),
    (PVC % "[ReadWriteOncePod]", None),
    (PVC % "[]", "pvc.accessModes: .*at least 1 access mode is required"),
    (PVC % "[ReadWriteOnce, ReadWriteMany]", "pvc.accessModes: .*PVC multiple accessModes"),
    (PVC % "[Bad]", 'pvc.accessModes: .*supported values: "ReadOnlyMany", "ReadWriteMany", "ReadWriteOnce"'),
    ("storage: {accessModes: [ReadWriteOnce, ReadWriteMany], volumeMode: FromStorageProfile}", None),
    ("storage: {accessModes: [ReadWriteOnce, Bad]}", "storage.accessModes: .*Unsupported value"),
    (f"storage: {{storageClassName: {'a' * 254}}}", "storage.storageClassName: .*longer than 253"),
    ("source: null", "source: .*either Source or SourceRef"),
    ("sourceRef: {kind: DataSource, name: a}", "source: .*either Source or SourceRef"),
    (f"storage: {{dataSource: {POPULATOR}}}", "source: .*External population is incompatible"),
    (f"source: null, storage: {{dataSource: {POPULATOR}, dataSourceRef: {POPULATOR}}}", None),
    ("source: null, storage: {dataSource: {kind: PersistentVolumeClaim, name: a}}", None),
    (
        f"source: null, storage: {{dataSource: {POPULATOR}, dataSourceRef: {{apiGroup: g, kind: K, name: a}}}}",
        "storage.dataSourceRef: .*must match",
    ),
    ("source: null, storage: {dataSource: {kind: K, name: a}}", "storage.dataSource.apiGroup: .*Required value"),
    ("source: null, storage: {dataSource: {apiGroup: g, kind: K, name: ''}}", "storage.dataSource.name: "),
    ("source: null, storage: {dataSourceRef: {apiGroup: g, kind: '', name: a}}", "storage.dataSourceRef.kind: "),
    (
        "source: null, storage: {dataSourceRef: {apiGroup: g, kind: K, name: a, namespace: b}}",
        "storage.dataSourceRef.namespace: .*not supported",
    ),
    (source(""), "source: .*Missing Data volume source"),
    ("source: {blank: {}}", "source: .*Multiple Data volume sources"),
    ("source: null, sourceRef: {kind: '', name: a}", "sourceRef.kind: .*Missing sourceRef kind"),
    ("source: null, sourceRef: {kind: Pod, name: a}", "sourceRef.kind: .*Unsupported sourceRef kind"),
    ("source: null, sourceRef: {kind: DataSource, name: ''}", "sourceRef.name: .*Missing sourceRef name"),
    ("source: {http: {url: ''}}", "source.http.url: .*source URL is empty"),
    ("source: {http: {url: example.org/a}}", "source.http.url: .*spec.source Invalid source URL:"),
    ("source: {http: {url: 'HTTP://u:p@[::1]:80/a b?c=%2F#d'}}", None),
    (source("s3: {url: 's3://bucket/key'}"), "source.s3.url: .*Invalid source URL scheme"),
    (source("gcs: {url: 'gs://bucket/key'}"), None),
    (f"source: {{http: {{checksum: ' SHA256:{'aB' * 32} '}}}}", None),
    (f"source: {{http: {{checksum: 'md5:{'0' * 32}'}}}}", None),
    (f"source: {{http: {{checksum: 'sha1:{'0' * 32}'}}}}", "source.http.checksum: .*Invalid checksum format"),
    (f"source: {{http: {{checksum: '{'0' * 64}'}}}}", "source.http.checksum: .*Invalid checksum format"),
    ("contentType: archive", None),
    ("contentType: archive, " + source("blank: {}"), "contentType: .*cannot be blank"),
    ("contentType: archive, " + source("registry: {url: 'docker://r/a'}"), "contentType: .*must be kubevirt"),
    (source("registry: {}"), "source.registry.url: .*either URL or ImageStream"),
    (source("registry: {url: 'docker://r/a', imageStream: a, pullMethod: node}"), "source.registry.url: .*either"),
    (source("registry: {url: r/a}"), "source.registry.url: .*Illegal registry source URL scheme"),
    (source("registry: {url: 'oci-archive:/a', pullMethod: host}"), "source.registry.pullMethod: .*pod or node"),
    (source("registry: {imageStream: a}"), "source.registry.pullMethod: .*only with node pull"),
    (source("registry: {imageStream: a, pullMethod: node}"), None),
    (source("pvc: {namespace: '', name: a}"), "source.pvc.namespace: .*source PVC is not valid"),
    (source("snapshot: {namespace: a, name: ''}"), "source.snapshot.name: .*source snapshot is not valid"),
    (source(IMAGEIO), None),
    (source("imageio: {url: 'https://e', diskId: d, insecureSkipVerify: true}"), "source.imageio.secretRef: "),
    (source("imageio: {url: 'https://e', diskId: d, secretRef: s}"), "source.imageio.certConfigMap: .*requires"),
    (source("vddk: {url: 'https://e', secretRef: s, uuid: u, backingFile: b, thumbprint: t}"), None),
    (source("vddk: {url: 'https://e', secretRef: s, uuid: u, backingFile: b}"), "source.vddk.thumbprint: .*VDDK"),
]

FROZEN = ".*Cannot update DataVolume Spec"
AS_USERS_WRITE = """
    source: {http: {secretRef: '', extraHeaders: [], insecureSkipVerify: false}}, finalCheckpoint: false,
    storage: {selector: {matchLabels: {}, matchExpressions: [{key: a, operator: Exists, values: []}]}}"""
AS_GO_REWRITES = """
    source: {http: {secretRef: null, extraHeaders: null, insecureSkipVerify: null}}, finalCheckpoint: null,
    storage: {resources: {requests: {storage: 1Gi}},
              selector: {matchLabels: null, matchExpressions: [{key: a, operator: Exists}]}}"""
SIZELESS_CLONE = "storage: {resources: null}, " + source("pvc: {namespace: a, name: b}")
STAGE = "checkpoints: [{previous: a, current: b}], finalCheckpoint: true"
CORRECTIONS = [
    ("", "source: {http: {url: 'https://example.org/b'}}", "source.http.url"),
    ("", "source: {http: {secretRef: login}}", "source.http.secretRef"),
    ("", f"source: {{http: {{checksum: 'md5:{'0' * 32}'}}}}", "source.http.checksum"),
    ("", "source: {http: {extraHeaders: ['A: b']}}", "source.http.extraHeaders"),
    ("", source("s3: {url: 'https://example.org/a/b'}"), "source.s3"),
    (source("registry: {url: 'docker://a'}"), "source: {registry: {platform: {architecture: b}}}", "source.reg.*"),
    (source(IMAGEIO), "source: {imageio: {diskId: e}}", "source.imageio.diskId"),
    (f"{source(IMAGEIO)}, {STAGE}", "source: {imageio: {secretRef: t}}", "source.imageio.secretRef"),
    (source(IMAGEIO), STAGE, "checkpoints"),
]
CHANGED_VOLUMES = [
    (AS_USERS_WRITE, AS_GO_REWRITES, None),
    (SIZELESS_CLONE, "storage: {resources: {}}", None),
    (SIZELESS_CLONE, size("1Gi"), None),
    (source("pvc: {namespace: a, name: b}"), size("null"), "storage.*not shrink"),
    (source("pvc: {namespace: a, name: b}"), "source: {pvc: {namespace: c}}", "source.pvc.namespace: " + FROZEN),
    ("", size(2**30), None),
    ("", size("2Gi"), None),
    ("", size("1G"), f"storage.{SIZE}{FROZEN}: the size can grow, but not shrink"),
    (PVC % "[ReadWriteOnce]", "pvc: {resources: {requests: {storage: 1Mi}}}", "pvc.*not shrink"),
    ("", "storage: {resources: {limits: {storage: 2Gi}}}", "storage.resources.limits" + FROZEN),
    ("", size("10GB"), "storage.resources.requests[^,]*like 10Gi or 10G$"),
    *((start, change, None) for start, change, _ in CORRECTIONS),
    ("", source(IMAGEIO), "source.imageio: " + FROZEN),
    ("", source("pvc: {namespace: a, name: b}"), "source.pvc: " + FROZEN),
    (f"{source(IMAGEIO)}, {STAGE}", "source: {imageio: {diskId: e}}", f"source.imageio.diskId: {FROZEN}.*one disk"),
    (f"{source(IMAGEIO)}, {STAGE}", "checkpoints: null", "checkpoints: " + FROZEN),
    ("", source("blank: {}"), "source.blank: " + FROZEN),
    ("", PVC % "[ReadWriteOnce]", "pvc: " + FROZEN),
    ("", "storage: {storageClassName: fast}", "storage.storageClassName: " + FROZEN),
    (AS_USERS_WRITE, "storage: {selector: {matchExpressions: [{key: b, operator: Exists}]}}", "storage.sel" + FROZEN),
    ("", "preallocation: true", "preallocation: " + FROZEN),
    ("", STAGE, "checkpoints: " + FROZEN),
]


def template(change):
    return f"template: {{spec: {{{change}}}}}"


NEW_CRONS = [
    *(
        (f"schedule: '{schedule}'", None)
        for schedule in ("", "*/5 0-6,22 ? JAN mon", "@daily", "@every 1h30m", "CRON_TZ=Europe/Oslo 0 3 * * *")
    ),
    *(
        (f"schedule: '{schedule}'", "schedule: .*Illegal cron schedule")
        for schedule in ("daily", "* * * *", "* * * * * *", "@every 1d", "@reboot")
    ),
    ("managedDataSource: ''", "managedDataSource: .*Illegal ManagedDataSource value"),
    (f"managedDataSource: {'a' * 64}", "managedDataSource: .*longer than 63"),
    ("importsToKeep: 0, garbageCollect: Never", None),
    ("importsToKeep: -1", "importsToKeep: .*Illegal ImportsToKeep value"),
    ("garbageCollect: Always", "garbageCollect: .*Illegal GarbageCollect value"),
    (template(source("blank: {}")), "template.spec.source: .*Missing source"),
    (template("contentType: kubevirt"), "template.spec.contentType: .*Unsettable fields"),
    (template(STAGE), "template.spec.checkpoints: .*Unsettable fields"),
    (template(size("null")), "template.spec.storage.*Storage size is missing"),
]
CHANGED_CRONS = [
    (template(AS_USERS_WRITE), f"template: {{status: {{}}, metadata: {{}}, spec: {{{AS_GO_REWRITES}}}}}", None),
    ("", "schedule: '@daily', importsToKeep: 0, garbageCollect: Never, retentionPolicy: None", None),
    ("", "template: {metadata: {labels: {a: b}}}", None),
    ("", template(size("512Mi")), None),
    ("", "schedule: daily", "schedule: .*Illegal cron schedule"),
    ("", "managedDataSource: other", "managedDataSource: .*Cannot update DataImportCron Spec"),
]
NEW_PROFILES = [
    ("claimPropertySets: [{accessModes: [ReadWriteMany], volumeMode: Block}]", None),
    ("claimPropertySets: [{accessModes: [RWX], volumeMode: Block}]", "claimPropertySets.*Illegal AccessMode"),
]
NEW_INSTALLATIONS = [
    ("certConfig: {ca: {duration: 48h0m0s, renewBefore: 47h}, server: {duration: 1h}, client: {}}", None),
    ("certConfig: {ca: {duration: 1h, renewBefore: 60m}}", "certConfig.ca.renewBefore: .*less than duration"),
    ("certConfig: {server: {renewBefore: 30h}}", "certConfig.server.renewBefore: .*24h by default"),
    ("certConfig: {client: {duration: 2d}}", "certConfig.client.duration: .*like 90m"),
]
NEW_IMPORT_SOURCES = [
    ("contentType: archive, preallocation: true", None),
    ("source: null", "source: .*Missing import source"),
    (source(""), "source: .*Missing import source"),
    ("source: {blank: {}}", "source: .*Multiple import sources"),
    ("source: {http: {url: example.org/a}}", "source.http.url: .*Invalid source URL"),
    ("contentType: iso", "contentType: .*ContentType not one of"),
    ("contentType: archive, " + source("blank: {}"), "contentType: .*cannot be blank"),
    (f"{source(IMAGEIO)}, {STAGE}", "targetClaim: .*without specifying a target claim"),
    (f"{source(IMAGEIO)}, {STAGE}, targetClaim: disk", None),
]
CHANGED_IMPORT_SOURCES = [
    ("", "source: {http: {url: 'https://example.org/b'}}", "source.http.url: .*Cannot update VolumeImportSource Spec"),
    ("", STAGE, "checkpoints: .*Cannot update VolumeImportSource Spec"),
    (f"{source(IMAGEIO)}, targetClaim: disk", STAGE, None),
]
VALID = {
    DataVolume: VOLUME,
    DataImportCron: CRON,
    StorageProfile: "{}",
    CDI: "{}",
    VolumeImportSource: "{source: {http: {url: 'https://example.org/a'}}}",
    VolumeUploadSource: "{}",
    VolumeCloneSource: "{source: {kind: PersistentVolumeClaim, name: a}}",
}


def merged(base, patch):
    if not (isinstance(base, dict) and isinstance(patch, dict)):
        return patch
    both = base | {key: merged(base.get(key), value) for key, value in patch.items()}
    return {key: value for key, value in both.items() if value is not None}


def manifest(kind, namespace, change):
    spec = merged(yaml.safe_load(VALID[kind]), yaml.safe_load(f"{{{change}}}"))
    metadata = {"generateName": "case-", "namespace": namespace}
    return {"apiVersion": kind.kind.api_version, "kind": kind.kind.name, "metadata": metadata, "spec": spec}


async def check(request, refusal, case):
    try:
        await request
        answer = None
    except ApiError as error:
        answer = error.message
    assert re.search(rf"spec\.{refusal}", answer or "accepted") if refusal else answer is None, f"{case}: {answer}"


@pytest.mark.parametrize(
    ("kind", "cases"),
    [
        (DataVolume, NEW_VOLUMES),
        (DataImportCron, NEW_CRONS),
        (StorageProfile, NEW_PROFILES),
        (CDI, NEW_INSTALLATIONS),
        (VolumeImportSource, NEW_IMPORT_SOURCES),
        (VolumeUploadSource, [("contentType: archive", None), ("contentType: iso", "contentType: .*not one of")]),
        (
            VolumeCloneSource,
            [("", None), ("source: null", "source: Required"), ("source: {name: null}", "source.name: ")],
        ),
    ],
)
async def test_a_wrong_manifest_is_refused_by_field(kube, kind, cases):
    for change, refusal in cases:
        body = manifest(kind, kube.namespace, change)
        await check(
            kube.client.request("POST", kind.kind.path(kube.namespace), body, query={"dryRun": "All"}), refusal, change
        )


@pytest.mark.parametrize(
    ("kind", "cases"),
    [
        (DataVolume, CHANGED_VOLUMES),
        (DataImportCron, CHANGED_CRONS),
        (VolumeImportSource, CHANGED_IMPORT_SOURCES),
        (VolumeUploadSource, [("", "contentType: archive", "contentType: .*Cannot update VolumeUploadSource Spec")]),
    ],
)
async def test_a_spec_can_be_respelled_but_not_changed(kube, kind, cases):
    for start, change, refusal in cases:
        created = await kube.client.create(kind, manifest(kind, kube.namespace, start))
        await check(kube.client.patch(created, {"spec": yaml.safe_load(f"{{{change}}}")}), refusal, change)
        await kube.client.delete(created)


async def test_a_source_is_fixed_once_it_has_succeeded(kube):
    refused = [(start, change, f"{field}: {FROZEN}: it has succeeded") for start, change, field in CORRECTIONS]
    for start, change, refusal in [*refused, (AS_USERS_WRITE, AS_GO_REWRITES, None), ("", size("2Gi"), None)]:
        created = await kube.client.create(DataVolume, manifest(DataVolume, kube.namespace, start))
        done = await kube.client.patch_status(created, {"phase": "Succeeded"})
        await check(kube.client.patch(done, {"spec": yaml.safe_load(f"{{{change}}}")}), refusal, change)
        await kube.client.delete(created)


@pytest.mark.parametrize("kind", [DataImportCron, VolumeImportSource, VolumeUploadSource])
async def test_a_name_must_fit_a_label(kube, kind):
    body = manifest(kind, kube.namespace, "") | {"metadata": {"name": "a" * 64, "namespace": kube.namespace}}
    with pytest.raises(ApiError, match=r"metadata\.name: .*longer than 63"):
        await kube.client.create(kind, body)
