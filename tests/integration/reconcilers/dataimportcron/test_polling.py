import pytest

from cdi_async.api import names
from cdi_async.api.core import ConfigMap, Event, Pod, Secret
from cdi_async.api.dataimportcron import DataImportCron
from cdi_async.api.datasource import DataSource
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim
from cdi_async.reconcilers import dataimportcron
from cdi_async.reconcilers.dataimportcron import queue
from tests.support.crashes import Fuse, install_fuses, mortal
from tests.support.crons import OURS, REGISTRY, digest, let_clone, named
from tests.support.kube import annotations
from tests.support.volumes import HTTP, job_of, uid
from tests.support.waiting import eventually


async def test_from_the_first_poll_to_a_restart_that_writes_nothing(crons, caplog):
    kube, preference = crons.kube, {"instancetype.kubevirt.io/default-preference": "fedora"}
    async with crons.running():
        cron = await crons.create(labels={**preference, "team": "a"}, annotations={names.RETAIN_POD: "true"})
        pod = await crons.poller()
        assert pod["metadata"]["ownerReferences"][0]["uid"] == uid(cron)
        assert job_of(pod)["origin"]["url"] == REGISTRY["registry"]["url"]
        await crons.says("UpToDate", "NoDigest")
        assert (await kube.until(DataSource, "os"))["spec"] == {"source": {}}

        await crons.poll(1)
        volume = await kube.until(DataVolume, named(1))
        assert volume["spec"]["source"]["registry"]["url"].endswith(f":5000/disks/fedora@{digest(1)}")
        assert annotations(volume).items() >= {names.BIND_IMMEDIATELY: "true", names.RETAIN_POD: "true"}.items()
        assert "ownerReferences" not in volume["metadata"]
        await crons.work(named(1), "Running", "Pod is running")
        await crons.says("Progressing", "ImportProgressing")
        assert (await kube.get(DataSource, "os"))["spec"] == {"source": {}}

        await crons.work(named(1), "Succeeded")
        for each in (await crons.offers(1), await kube.get(Claim, named(1))):
            assert each["metadata"]["labels"].items() >= (OURS | preference).items()
            assert "team" not in each["metadata"]["labels"]
        cron = await crons.says("UpToDate", "UpToDate")
        assert cron["status"]["currentImports"] == [{"DataVolumeName": named(1), "Digest": digest(1)}]
        assert cron["status"]["lastImportedPVC"] == {"namespace": kube.namespace, "name": named(1)}
        assert cron["status"]["lastExecutionTimestamp"] == annotations(cron)[names.LAST_POLL]
        assert cron["status"]["sourceFormat"] == "pvc"

        await kube.delete(DataSource, "os")
        await crons.offers(1)
        await crons.volumes.until_a_restart_would_write_nothing(crons.running, caplog)

    await kube.annotate(DataImportCron, "cron", {names.NEXT_POLL: "2020-01-01T00:00:00Z"})
    async with crons.running():
        await crons.poller()


async def test_failures_say_why_and_leave_the_last_good_image(crons):
    kube = crons.kube
    async with crons.running():
        await crons.create(source=HTTP)
        await crons.poll(1, validator="etag:1")
        assert annotations(await kube.until(Claim, named(1)))[names.IMPORT_VALIDATOR] == "etag:1"
        await crons.imported(1)

        await crons.answer({"result": "fatal", "message": "HTTP 503"})
        await crons.says("UpToDate", "PollFailed", "HTTP 503")
        await kube.event("cron", "PollFailed", "HTTP 503")
        assert (await crons.annotations())[names.DESIRED_DIGEST] == digest(1)

        await crons.poll(2, checksum=digest(2))
        await crons.work(named(2), "Failed", "ChecksumError", "checksum mismatch", fatal=True)
        await crons.says("UpToDate", "ImportProgressing", "checksum mismatch")
        await kube.event("cron", "ImportFailed", "checksum mismatch")
        failed = await kube.get(DataVolume, named(2))
        await crons.poll(2, checksum=digest(2))
        await kube.until(DataVolume, named(2), lambda it: uid(it) != uid(failed))
        await crons.work(named(2), "Running", "Error", "not a disk")
        await crons.says("Progressing", "ImportProgressing", "not a disk")
        await crons.offers(1)

        await crons.poll(3, validator="etag:3")
        await crons.imported(3)
        await crons.left(1, 3)


async def test_what_is_missing_is_named_and_need_not_wait_for_the_schedule(crons):
    kube = crons.kube
    await crons.create(source={"http": {**HTTP["http"], "certConfigMap": "ca", "secretRef": "login"}})
    async with crons.running():
        for kind, name in ((Secret, "login"), (ConfigMap, "ca")):
            missing = f"{kind.kind.name} {name} does not exist in namespace {kube.namespace}"
            await crons.says("UpToDate", "NoDigest", missing)
            await kube.event("cron", "PollFailed", missing)
            await kube.create(kind, name)
        await crons.poller()


async def test_pollers_take_turns_and_a_waiting_cron_says_so(crons, monkeypatch):
    monkeypatch.setattr(queue, "MAX_PER_NAMESPACE", 1)
    async with crons.running():
        await crons.create()
        first = await crons.poller()
        await crons.create("second", managedDataSource="other")
        await crons.says("Progressing", "PollQueued", name="second")
        await crons.says("UpToDate", "NoDigest", "waits its turn", name="second")
        assert await crons.names(Pod) == {first["metadata"]["name"]}
        await crons.volumes.kubelet.finish(first["metadata"]["name"], {"result": "fatal", "message": "HTTP 503"})
        assert (await crons.poller())["metadata"]["name"].startswith("poller-second")
        await crons.says("Progressing", "NoImport", name="second")


async def test_a_poller_that_is_refused_says_so(crons):
    await crons.volumes.quota({"pods": "0"}, {"pods": "0"})
    async with crons.running():
        await crons.create()
        await crons.says("UpToDate", "NoDigest", "Raise the ResourceQuota")


@pytest.mark.parametrize(
    ("spec", "reason", "text"),
    [
        ({"schedule": "99 * * * *"}, "InvalidSchedule", "bad minute"),
        ({"source": {"registry": {"imageStream": "os", "pullMethod": "node"}}}, "UnsupportedSource", "imageStream"),
    ],
)
async def test_a_cron_that_cannot_poll_says_so(crons, spec, reason, text):
    async with crons.running():
        await crons.create(**spec)
        await crons.says("UpToDate", reason, text)
        await crons.kube.event("cron", reason, text)
    assert not await crons.names(Pod)


async def test_the_schedule_polls_a_claim_without_a_pod(crons):
    kube, source = crons.kube, {"pvc": {"namespace": crons.kube.namespace, "name": "master"}}
    async with crons.volumes.running(dataimportcron):
        await crons.create(source=source, schedule="@every 1s")
        await crons.says("UpToDate", "NoDigest", "PVC master does not exist")
        volume = await kube.until(DataVolume, f"os-{uid(await kube.claim('master'))[:12]}")
    assert volume["spec"]["source"] == source
    assert not await crons.names(Pod)


async def test_another_namespaces_claim_needs_the_accounts_right(crons):
    kube, far = crons.kube, await crons.kube.elsewhere()
    master = await far.claim("master")
    source = {"pvc": {"namespace": far.namespace, "name": "master"}}
    async with crons.volumes.running(dataimportcron):
        await crons.create(source=source, schedule="@every 1s", serviceAccountName="golden")
        by_hand = {names.DESIRED_DIGEST: f"uid:{uid(master)}"}
        await crons.create("by-hand", source=source, schedule="", managedDataSource="other", annotations=by_hand)
        for name, account in (("cron", "golden"), ("by-hand", "default")):
            await crons.says("Progressing", "NotAuthorized", f"{kube.namespace}:{account} has insufficient", name)
        assert names.DESIRED_DIGEST not in await crons.annotations()

        await let_clone(far, kube, "golden")
        assert await eventually(lambda: crons.names(DataVolume)) == {f"os-{uid(master)[:12]}"}


async def test_a_crash_after_every_single_write_loses_nothing(crons, monkeypatch):
    install_fuses(monkeypatch)
    kube, crashes = crons.kube, []
    await crons.create(importsToKeep=1)

    async def through_crashes(reached):
        while not await reached():
            fuse = Fuse(1)
            async with mortal(crons.volumes.running(dataimportcron, drain=0), lambda *_, fuse=fuse: fuse):
                await eventually(lambda fuse=fuse: fuse.blown)
            crashes.extend(fuse.writes)

    async def settled(version):
        source = (await kube.get(DataSource, "os"))["spec"]["source"]
        status = (await kube.get(DataImportCron, "cron"))["status"]
        assert not source or await kube.get(DataVolume, source["pvc"]["name"])
        recorded = status.get("lastImportedPVC", {}).get("name") == named(version)
        return recorded and await crons.names(DataVolume) == {named(version)} and not await crons.names(Pod)

    for version in (1, 2):
        await kube.annotate(DataImportCron, "cron", {names.NEXT_POLL: None})
        await through_crashes(lambda: crons.names(Pod))
        outcome = {"result": "complete", "version": {"digest": digest(version)}}
        await crons.volumes.kubelet.finish((await crons.poller())["metadata"]["name"], outcome)
        await through_crashes(lambda version=version: kube.get(DataVolume, named(version)))
        await kube.set_status(DataVolume, named(version), phase="Succeeded")
        await through_crashes(lambda version=version: settled(version))
    assert (await kube.get(DataSource, "os"))["spec"]["source"]["pvc"]["name"] == named(2)
    created = sorted(write.rpartition("/")[2] for write in crashes if write.startswith("POST"))
    assert created == ["datasources", "datavolumes", "datavolumes", "pods", "pods"]
    assert not await kube.list(Event, fields="type=Warning")
