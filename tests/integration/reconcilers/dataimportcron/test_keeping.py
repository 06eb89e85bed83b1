from cdi_async.api import names
from cdi_async.api.core import Pod
from cdi_async.api.dataimportcron import DataImportCron
from cdi_async.api.datasource import DataSource
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim, StorageClass, VolumeSnapshot
from cdi_async.api.storageprofile import StorageProfile
from cdi_async.reconcilers import storageprofile
from cdi_async.reconcilers.dataimportcron import garbage_collection
from tests.faults.clone_tokens import clone_token, signing_key
from tests.support.crons import OURS, digest, let_clone, named
from tests.support.kube import annotations, condition, idle, unique
from tests.support.volumes import size, uid

STORAGE = {"accessModes": ["ReadWriteOnce"], "volumeMode": "Block", **size("1Gi")}


def pvc(kube, version):
    return {"pvc": {"namespace": kube.namespace, "name": named(version)}}


async def test_old_imports_go_unless_somebody_depends_on_them(crons, monkeypatch):
    monkeypatch.setattr(garbage_collection, "RETRY_SECONDS", 0.1)
    kube, far = crons.kube, await crons.kube.elsewhere()
    await crons.create(schedule="", importsToKeep=1)
    await let_clone(kube, far)
    await far.create(DataSource, "pinned", spec={"source": pvc(kube, 1)})
    reference = {"kind": "DataSource", "namespace": kube.namespace, "name": "os"}
    pin = {names.CLONE_SOURCE: f"pvc {kube.namespace}/{named(2)}"}
    pin |= clone_token(await signing_key(crons.volumes.home), pvc(kube, 2), far, "clone")
    await far.create(DataVolume, "clone", annotations=pin, spec={"sourceRef": reference, "storage": STORAGE})
    await crons.volumes.foreign_pod("reader", named(3))
    async with crons.running():
        await crons.imported(1, 2, 3, 4, 5)
        await crons.left(1, 2, 3, 5)
        await far.delete(DataSource, "pinned")
        await crons.left(2, 3, 5)
        await far.delete(DataVolume, "clone")
        await crons.left(3, 5)
        await kube.delete(Pod, "reader")
        await crons.left(5)
        await kube.event("cron", "ImportDeleted", f"{named(3)}: it is outdated, and importsToKeep is 1")


async def test_without_the_right_to_clone_it_nobody_holds_an_import_from_another_namespace(crons):
    kube, far = crons.kube, await crons.kube.elsewhere()
    await crons.volumes.cluster_wide.install(VolumeSnapshot)
    await crons.create(schedule="", importsToKeep=1, retentionPolicy="None")
    through = {"sourceRef": {"kind": "DataSource", "namespace": kube.namespace, "name": "os"}, "storage": STORAGE}
    for_another = clone_token(await signing_key(crons.volumes.home), pvc(kube, 7), far, "token")
    await far.claim("copy", annotations={names.CLONE_REQUEST: f"{kube.namespace}/{named(1)}"})
    await far.create(DataVolume, "direct", spec={"source": pvc(kube, 1), "storage": STORAGE})
    await far.create(DataVolume, "token", annotations=for_another, spec={"source": pvc(kube, 1), "storage": STORAGE})
    await far.create(DataVolume, "choosing", spec=through)
    pin = {names.CLONE_SOURCE: f"pvc {kube.namespace}/{named(1)}"}
    await far.create(DataVolume, "pinned", annotations=pin, spec=through)
    await far.create(DataSource, "pin", spec={"source": pvc(kube, 1)}, status={"source": pvc(kube, 1)})
    await far.create(VolumeSnapshot, "unreadable", spec={"source": 7})
    try:
        async with crons.running():
            await crons.imported(1, 2)
            await crons.left(2)
            await kube.delete(DataImportCron, "cron")
            await kube.gone(DataSource, "os")
            await crons.left()
    finally:
        for kind in (DataVolume, Claim, DataSource, VolumeSnapshot):
            await kube.client.request("DELETE", kind.kind.path(far.namespace))


async def test_an_import_of_an_earlier_release_stays_for_any_data_source(crons):
    kube, far = crons.kube, await crons.kube.elsewhere()
    await crons.create(schedule="", importsToKeep=1)
    await far.create(DataSource, "pin", spec={"source": pvc(kube, 1)})
    async with crons.running() as manager:
        await crons.imported(1)
        for kind in (DataVolume, Claim):
            await kube.annotate(kind, named(1), {names.RESTRICTED_PINS: None})
        await crons.imported(2)
        await idle(manager)
        await crons.left(1, 2)
        await far.delete(DataSource, "pin")
        await crons.left(2)


async def test_going_back_reuses_an_import_and_makes_it_the_newest(crons):
    kube = crons.kube
    before = await kube.claim(named(1), bound=True)
    await crons.create(schedule="", importsToKeep=2, annotations={names.DESIRED_DIGEST: digest(1)})
    async with crons.running():
        await crons.offers(1)
        await crons.imported(2)
        await crons.want(1)
        await crons.offers(1)
        await crons.imported(3)
        await crons.left(1, 3, kinds=[Claim])
        assert uid(await kube.get(Claim, named(1))) == uid(before)

        deleted = await kube.get(DataVolume, named(3))
        await kube.delete(DataVolume, named(3))
        await kube.delete(Claim, named(3))
        await kube.until(DataVolume, named(3), lambda it: uid(it) != uid(deleted))


async def test_a_data_source_without_the_label_is_pinned_and_a_second_cron_stands_back(crons):
    kube = crons.kube
    await crons.create(schedule="")
    async with crons.running():
        await crons.imported(1)
        await crons.create("second", schedule="", annotations={names.DESIRED_DIGEST: digest(1)})
        taken = ("ErrDataSourceAlreadyManaged", "DataSource os is already managed by DataImportCron cron")
        await crons.says("UpToDate", *taken, name="second")
        await kube.event("second", *taken)

        await kube.label(DataSource, "os", {names.CRON_LABEL: None})
        await crons.says("UpToDate", "UpToDate", name="second")
        assert (await kube.get(Claim, named(1)))["metadata"]["labels"].items() >= OURS.items()
        await crons.want(2)
        await crons.work(named(2), "Succeeded")
        await kube.until(DataImportCron, "cron", lambda it: it["status"]["lastImportedPVC"]["name"] == named(2))
        await crons.offers(1)
        pinned = await crons.says("UpToDate", "UpToDate", f"lacks the label {names.CRON_LABEL}=cron")
        assert condition(pinned, "UpToDate")["status"] == "True"
        await kube.label(DataSource, "os", OURS)
        await crons.offers(2)


async def test_retention(crons, monkeypatch):
    monkeypatch.setattr(garbage_collection, "RETRY_SECONDS", 0.1)
    kube = crons.kube

    async def recreate(version, **spec):
        await kube.delete(DataImportCron, "cron")
        await crons.create(schedule="", annotations={names.DESIRED_DIGEST: digest(version)}, **spec)

    await recreate(1, retentionPolicy="None")
    await kube.create(DataSource, "mine", spec={"source": pvc(kube, 1)})
    async with crons.running():
        await crons.imported(1, 2)
    await recreate(2)
    async with crons.running() as manager:
        await crons.says("UpToDate", "UpToDate")
        await kube.delete(DataImportCron, "cron")
        await idle(manager)
    async with crons.running() as manager:
        await idle(manager)
        assert (await crons.names(Claim), await crons.names(DataSource)) == ({named(1), named(2)}, {"os", "mine"})
        await recreate(2, retentionPolicy="None")
        await crons.says("UpToDate", "UpToDate")

    await crons.volumes.foreign_pod("reader", named(2))
    await kube.delete(DataImportCron, "cron")
    async with crons.running() as manager:
        await kube.gone(DataSource, "os")
        await kube.delete(Pod, "reader")
        await crons.left(1)
        await idle(manager)
        assert (await crons.names(Claim), await crons.names(DataSource)) == ({named(1)}, {"mine"})
        await kube.delete(DataSource, "mine")
        await crons.left()
        await kube.event(named(1), "ImportDeleted", "its retentionPolicy was None")


async def test_what_merely_carries_a_crons_labels_is_not_deleted(crons):
    kube, copied = crons.kube, OURS | {names.CRON_CLEANUP_LABEL: "true"}
    await kube.claim("os-backup", labels=copied, bound=True)
    backup = {"pvc": {"namespace": kube.namespace, "name": "os-backup"}}
    await kube.create(DataSource, "mine", labels=copied, spec={"source": backup})  # CDI hands the labels on.
    await crons.create(schedule="", importsToKeep=1, retentionPolicy="None")
    async with crons.running() as manager:
        await crons.imported(1)
        await kube.delete(DataImportCron, "cron")
        await kube.gone(DataSource, "os")
        await kube.gone(Claim, named(1))
        await idle(manager)
    assert (await crons.names(Claim), await crons.names(DataSource)) == ({"os-backup"}, {"mine"})


async def test_old_imports_under_other_names_are_collected_and_copies_are_not(crons):
    kube, used = crons.kube, {names.LAST_USE: "2020-01-01T00:00:00Z"}
    await kube.claim("old", labels=OURS, annotations=used, bound=True)
    await kube.claim("copy", labels=OURS, annotations=used | {names.RESTRICTED_PINS: "true"}, bound=True)
    cloned = {"dataSource": {"kind": Claim.kind.name, "name": "gone"}}
    await kube.claim("clone", labels=OURS, annotations=used, spec=cloned, bound=True)
    await crons.create(schedule="", importsToKeep=1)
    async with crons.running() as manager:
        await crons.imported(1)
        await kube.event("cron", "ImportDeleted", "old: it is outdated")
        await idle(manager)
    assert await crons.names(Claim) == {named(1), "copy", "clone"}


async def test_an_unreadable_object_may_be_a_user_so_nothing_is_collected(crons, caplog):
    kube = crons.kube
    await crons.volumes.cluster_wide.install(VolumeSnapshot)
    await kube.create(VolumeSnapshot, "odd", spec={"source": 7})
    await crons.create(schedule="", importsToKeep=1)
    async with crons.running() as manager:
        await crons.imported(1, 2)
        await crons.says("UpToDate", "UpToDate")
        await idle(manager)
        assert await crons.names(Claim) == {named(1), named(2)}
        await kube.patch(VolumeSnapshot, "odd", {"spec": {"source": {}}})
        await crons.imported(3)
        await crons.left(3)
    assert "No import is collected" in caplog.text


async def test_on_a_new_default_class_a_successor_is_filled_before_the_import_goes(crons):
    kube, default = crons.kube, {names.DEFAULT_VIRT_CLASS: "true"}
    old, new = await crons.volumes.storage_class(annotations=default), await crons.volumes.storage_class()

    async def move(source, target):
        await kube.annotate(StorageClass, target, default)
        await kube.annotate(StorageClass, source, {names.DEFAULT_VIRT_CLASS: None})

    def on(name, version=1):
        return kube.until(Claim, named(version), lambda it: it["spec"]["storageClassName"] == name)

    successor = (1, 1)
    async with crons.running(storageprofile) as manager:
        await crons.create(schedule="")
        await crons.want(1)
        await on(old)
        await move(old, new)
        await on(new)
        await kube.event("cron", "ImportDeleted", f"starts over on StorageClass {new}")
        await crons.imported(1)
        finished = await on(new)
        await kube.create(DataSource, "pinned", spec={"source": pvc(kube, 1)})

        await move(new, old)
        await on(old, successor)
        await crons.says("UpToDate", "ImportProgressing")
        await crons.offers(1)
        await crons.work(named(successor), "Succeeded")
        await crons.offers(successor)
        await crons.says("UpToDate", "UpToDate")
        await idle(manager)
        assert uid(await on(new)) == uid(finished)
        await kube.delete(DataSource, "pinned")
        await crons.left(successor)
        await kube.event("cron", "ImportDeleted", f"{named(successor)} holds this version")
        assert (await crons.annotations())[names.CRON_STORAGE_CLASS] == old

        await kube.delete(DataImportCron, "cron")
        await crons.create(schedule="", annotations={names.DESIRED_DIGEST: digest(1)})
        await crons.says("UpToDate", "UpToDate")
        await crons.left(successor)


async def test_imports_become_snapshots_and_claims_again(crons):
    kube, name = crons.kube, unique("class")
    await crons.volumes.cluster_wide.install(VolumeSnapshot)
    await crons.volumes.cluster_wide.create(StorageProfile, name, spec={})

    async def keep_as(form):
        await kube.set_status(StorageProfile, name, dataImportCronSourceFormat=form, snapshotClass="snaps")
        await kube.until(DataImportCron, "cron", lambda it: it["status"]["sourceFormat"] == form)

    async def snapped(version, meanwhile):
        snapshot = await kube.until(VolumeSnapshot, named(version))
        await crons.says("UpToDate", "ImportProgressing", "Snapshot of imported data")
        await crons.offers(*meanwhile)
        await kube.patch(VolumeSnapshot, named(version), {"status": {"readyToUse": True}})
        await crons.offers(version, "snapshot")
        await crons.left()
        return snapshot

    async with crons.running():
        await crons.create(storage={**STORAGE, "storageClassName": name}, importsToKeep=1)
        await crons.poll(1)
        await crons.imported(1)
        await keep_as("snapshot")
        snapshot = await snapped(1, meanwhile=(1, "pvc"))
        source = {"persistentVolumeClaimName": named(1)}
        assert snapshot["spec"] == {"source": source, "volumeSnapshotClassName": "snaps"}
        wanted = {names.SOURCE_VOLUME_MODE: "Block", names.ADVISED_RESTORE_SIZE: "1Gi"}
        assert annotations(snapshot).items() >= wanted.items()

        await crons.poll(2)
        await crons.work(named(2), "Succeeded")
        await snapped(2, meanwhile=(1, "snapshot"))
        await crons.left(2, kinds=[VolumeSnapshot])

        await keep_as("pvc")
        await kube.until(Claim, named(2))
        await crons.offers(2, "snapshot")
        await crons.imported(2)
        await kube.event("cron", "ImportDeleted", f"VolumeSnapshot {named(2)}: its PVC has replaced it")
        await crons.left(kinds=[VolumeSnapshot])
