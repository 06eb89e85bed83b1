import asyncio
import base64
from contextlib import asynccontextmanager, suppress

import pytest

from cdi_async import installation
from cdi_async.api import names
from cdi_async.api.cdi import CDISpec
from cdi_async.api.cdiconfig import CDIConfig, CDIConfigSpec
from cdi_async.api.populators import VolumeCloneSource
from cdi_async.api.storage import Claim, PersistentVolume, StorageClass, VolumeSnapshot
from cdi_async.api.storageprofile import StorageProfile
from cdi_async.reconcilers.operator import rbac
from cdi_async.reconcilers.operator.webhooks import webhook_configurations
from cdi_async.runtime import ApiError
from cdi_async.servers.webhooks import claims
from tests.support.cluster_wide import Scratch, kubeconfig_holding
from tests.support.kube import unique
from tests.support.structs import modes
from tests.support.uploads import Uploads
from tests.support.waiting import eventually

RWO, RWX, INFLATED = "ReadWriteOnce", "ReadWriteMany", "1138166334"
LABELLED = {names.APPLY_STORAGE_PROFILE_LABEL: "true"}
FROM_PROFILE = {"volumeMode": "FromStorageProfile"}


def registration(spec, ca_bundle=""):
    made = webhook_configurations(spec, "cdi", ca_bundle)
    return next((each for each in made if each["metadata"]["name"] == "cdi-api-pvc-mutate"), None)


@asynccontextmanager
async def webhook(kube, tmp_path):
    """The operator's registration, turned to loopback and this namespace, and a server with its own rights."""
    uploads = Uploads(kube, tmp_path)
    kubeconfig = await kubeconfig_holding(kube, rbac.API_SERVER, tmp_path / "apiserver")
    async with uploads.api(kubeconfig=kubeconfig) as port, Scratch(kube) as scratch:
        (hook,) = registration(CDISpec(), base64.b64encode(uploads.public.pem.encode()).decode())["webhooks"]
        hook["clientConfig"]["url"] = f"https://localhost:{port}{hook['clientConfig'].pop('service')['path']}"
        hook["namespaceSelector"] = {"matchLabels": {"kubernetes.io/metadata.name": kube.namespace}}
        await scratch.create(installation.MUTATING_WEBHOOK, kube.namespace, webhooks=[hook])

        async def in_effect():
            with suppress(ApiError):
                return await admitted(kube, storageClassName="", accessModes=[RWO], **FROM_PROFILE)

        await eventually(in_effect)
        yield scratch


async def admitted(kube, size="1Gi", *, labels=LABELLED, annotations=None, **spec):
    """The class, modes and size with which a claim is stored."""
    spec = {"resources": {"requests": {"storage": size}}, **spec}
    stored = (await kube.create(Claim, unique("claim"), labels=labels, annotations=annotations, spec=spec))["spec"]
    assert stored.get("volumeAttributesClassName") == spec.get("volumeAttributesClassName")
    size = stored["resources"]["requests"]["storage"]
    return stored.get("storageClassName"), *stored["accessModes"], stored["volumeMode"], size


async def profile(kube, scratch, name, *pairs, annotations=None):
    await scratch.create(StorageProfile, name, annotations=annotations, spec={})
    await kube.set_status(StorageProfile, name, claimPropertySets=modes(*pairs))


async def storage_class(kube, scratch, *pairs, mark=None, **options):
    name = unique("class")
    await scratch.create(StorageClass, name, annotations={mark: "true"} if mark else {}, provisioner="example.com/disk")
    if pairs:
        await profile(kube, scratch, name, *pairs, **options)
    return name


def test_it_is_not_registered_when_rendering_is_disabled():
    assert registration(CDISpec(config=CDIConfigSpec()))["webhooks"][0]["timeoutSeconds"] == 10
    assert not registration(CDISpec(config=CDIConfigSpec(webhook_pvc_rendering="Disabled")))


async def test_a_labelled_claim_is_completed_and_no_other(kube, tmp_path):
    async with webhook(kube, tmp_path) as scratch:
        minimum = {names.MINIMUM_CLAIM_SIZE: "512Mi"}
        name = await storage_class(kube, scratch, f"{RWX} Block", f"{RWO} Filesystem", annotations=minimum)
        of, whole = {"storageClassName": name}, {"storageClassName": name, "accessModes": [RWO]}
        snapshot = {"apiGroup": "snapshot.storage.k8s.io", "kind": "VolumeSnapshot", "name": "s"}
        archive = {names.CONTENT_TYPE: "archive"}

        assert await admitted(kube, **of, **FROM_PROFILE) == (name, RWX, "Block", "1Gi")
        assert await admitted(kube, **of, volumeAttributesClassName="gold") == (name, RWO, "Filesystem", INFLATED)
        assert await admitted(kube, "10Mi", **whole) == (name, RWO, "Filesystem", "536870912")
        assert await admitted(kube, **of, dataSource=snapshot) == (name, RWO, "Filesystem", "1Gi")
        assert await admitted(kube, **of, **FROM_PROFILE, annotations=archive) == (name, RWO, "Filesystem", INFLATED)
        untouched = (name, RWO, "Filesystem", "1Gi")
        assert await admitted(kube, **whole, labels={}) == untouched
        assert await admitted(kube, **whole, annotations={names.CREATED_FOR_DATA_VOLUME: "uid"}) == untouched

        await scratch.create(
            CDIConfig, "config", spec={}, status={"filesystemOverhead": {"storageClass": {name: "0.5"}}}
        )
        assert await admitted(kube, **of) == (name, RWO, "Filesystem", str(1536 << 20))
        await kube.patch(CDIConfig, "config", {"spec": {"webhookPvcRendering": "Disabled"}})
        assert await admitted(kube, **whole) == untouched

        await kube.delete(CDIConfig, "config")
        with pytest.raises(ApiError, match="Archive cannot have block volumeMode"):
            await admitted(kube, **of, volumeMode="Block", annotations=archive)
        with pytest.raises(ApiError, match="StorageClass typo does not exist"):
            await admitted(kube, storageClassName="typo")
        with pytest.raises(ApiError, match=r"resources\[storage\]: Required value"):
            await admitted(kube, **of, resources={})
        with pytest.raises(ApiError, match="at least 1MiB"):
            await admitted(kube, "10", **of)


async def test_a_clones_target_is_not_inflated_and_can_take_its_sources_size(kube, tmp_path):
    async with webhook(kube, tmp_path) as scratch:
        await scratch.install(VolumeSnapshot)
        same, other = [await storage_class(kube, scratch, f"{RWO} Filesystem", f"{RWO} Block") for _ in range(2)]
        for name, mode in (("files", "Filesystem"), ("device", "Block")):
            await kube.claim(name, spec={"storageClassName": same, "volumeMode": mode})
        await kube.set_status(Claim, "files", capacity={"storage": "2Gi"})
        await kube.create(VolumeSnapshot, "kept", spec={"source": {}}, status={"restoreSize": "3Gi"})
        for name in ("files", "device", "kept", "gone"):
            kind = VolumeSnapshot if name == "kept" else Claim
            await kube.create(VolumeCloneSource, name, spec={"source": {"kind": kind.kind.name, "name": name}})

        async def size(source, class_name=same, **options):
            reference = {"apiGroup": names.GROUP, "kind": "VolumeCloneSource", "name": source}
            options = {"resources": {}, "storageClassName": class_name, "dataSourceRef": reference, **options}
            return (await admitted(kube, **options))[-1]

        assert await size("gone", resources={"requests": {"storage": "5Gi"}}) == "5Gi"
        assert await size("files") == str(1 << 30)
        assert await size("files", other) == str(2 << 30)
        assert await size("files", volumeMode="Block") == str(2 << 30)
        assert await size("kept") == str(3 << 30)
        assert await size("device") == INFLATED
        for source, options, cause in (
            ("absent", {}, "VolumeCloneSource absent does not exist"),
            ("gone", {}, "the source pvc .* does not exist"),
            ("files", {"annotations": {names.DATA_SOURCE_NAMESPACE: "far"}}, "the source is in another namespace"),
        ):
            with pytest.raises(ApiError, match=f"cannot detect the required pvc size: {cause}"):
                await size(source, **options)


async def test_the_default_for_virtual_machines_outranks_a_default_that_nobody_asked_for(kube, tmp_path):
    async with webhook(kube, tmp_path) as scratch:
        general = await storage_class(kube, scratch, f"{RWO} Filesystem", mark=names.DEFAULT_CLASS)

        async def defaulted_by_kubernetes():
            return (await admitted(kube, labels={}, accessModes=[RWO]))[0] == general

        await eventually(defaulted_by_kubernetes)
        assert await admitted(kube, **FROM_PROFILE) == (general, RWO, "Filesystem", INFLATED)
        virtual = await storage_class(kube, scratch, f"{RWX} Block", mark=names.DEFAULT_VIRT_CLASS)
        assert await admitted(kube, **FROM_PROFILE) == (virtual, RWX, "Block", "1Gi")
        assert (await admitted(kube, storageClassName=general))[0] == general
        assert (await admitted(kube, volumeName="chosen"))[0] == general
        assert (await admitted(kube, annotations={names.CONTENT_TYPE: "archive"}))[0] == general


async def test_a_missing_profile_is_waited_for_and_then_done_without(kube, tmp_path, monkeypatch):
    async with webhook(kube, tmp_path) as scratch:
        name, waiting, wait = await storage_class(kube, scratch), asyncio.Event(), claims._awaited_profile

        def noticed(*arguments):
            waiting.set()
            return wait(*arguments)

        monkeypatch.setattr(claims, "PROFILE_WAIT_SECONDS", 0)
        assert await admitted(kube, storageClassName=name, **FROM_PROFILE) == (name, RWO, "Filesystem", INFLATED)
        assert await admitted(kube, storageClassName=name, volumeMode="Block") == (name, RWO, "Block", "1Gi")

        monkeypatch.setattr(claims, "PROFILE_WAIT_SECONDS", 9)
        monkeypatch.setattr(claims, "_awaited_profile", noticed)
        async with asyncio.TaskGroup() as tasks:
            early = tasks.create_task(admitted(kube, storageClassName=name, **FROM_PROFILE))
            await waiting.wait()
            await profile(kube, scratch, name, f"{RWX} Block")
        assert early.result() == (name, RWX, "Block", "1Gi")

        # One that knows no modes is complete. Waiting for it would outlast the webhook's time.
        monkeypatch.setattr(claims, "PROFILE_WAIT_SECONDS", 60)
        await kube.set_status(StorageProfile, name, storageClass=name, claimPropertySets=None)
        assert await admitted(kube, storageClassName=name, **FROM_PROFILE) == (name, RWO, "Filesystem", INFLATED)


async def test_without_a_class_object_a_free_volume_lends_its_modes(kube, tmp_path):
    async with webhook(kube, tmp_path) as scratch:
        name = unique("static")
        spec = {"storageClassName": name, "capacity": {"storage": "2Gi"}, "csi": {"driver": "d", "volumeHandle": "h"}}
        await scratch.create(PersistentVolume, name, spec=spec | modes(f"{RWX} Block")[0])
        await kube.set_status(PersistentVolume, name, phase="Available")
        assert await admitted(kube, storageClassName=name, **FROM_PROFILE) == (name, RWX, "Block", "1Gi")
