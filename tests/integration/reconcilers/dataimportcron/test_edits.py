"""Changes to a cron's spec, and crons that an earlier release has stored."""

import pytest

from cdi_async.api import names
from cdi_async.api.core import Pod
from cdi_async.api.dataimportcron import DataImportCron
from cdi_async.api.datasource import DataSource
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim
from cdi_async.reconcilers.dataimportcron import edits, publishing
from tests.support.crons import OURS, cron_value, digest, let_clone, named
from tests.support.kube import annotations
from tests.support.volumes import HTTP, job_of, size, uid
from tests.support.waiting import eventually


def is_observed(item):
    return item["status"]["observedGeneration"] == item["metadata"]["generation"]


async def edit(crons, **spec):
    await crons.kube.patch(DataImportCron, "cron", {"spec": spec})
    return await crons.kube.until(DataImportCron, "cron", is_observed)


async def next_poller(crons, old=None):
    async def find():
        pod = await crons.poller()
        return (not old or uid(pod) != uid(old)) and pod

    return await eventually(find)


async def test_a_corrected_source_is_polled_at_once_and_replaces_the_failing_import(crons):
    kube = crons.kube
    async with crons.running():
        await crons.create(source=HTTP)
        await crons.poll(1, checksum=digest(1))
        await crons.imported(1)
        await crons.poll(2, checksum=digest(2))
        await crons.work(named(2), "Running", "Error", "HTTP 401")
        poller = None
        for url in ("https://example.com/typo", "https://example.com/right"):
            await edit(crons, template={"spec": {"source": {"http": {"url": url, "secretRef": None}}}})
            poller = await next_poller(crons, poller)
            assert job_of(poller)["origin"]["url"] == url
        await crons.left(1)
        await crons.offers(1)
        await crons.poll(2, checksum=digest(2))
        assert (await kube.until(DataVolume, named(2)))["spec"]["source"]["http"]["url"] == url


async def test_a_new_schedule_counts_from_now_and_none_stops_the_poller(crons):
    async with crons.running():
        await crons.create(schedule="99 * * * *")
        await crons.says("UpToDate", "InvalidSchedule", "Correct spec.schedule")
        await edit(crons, schedule="@yearly")
        await crons.poll(1)
        await crons.imported(1)
        assert (await crons.annotations())[names.NEXT_POLL].endswith("-01-01T00:00:00Z")
        await edit(crons, schedule="@hourly")
        poller = await crons.poller()
        await crons.says("UpToDate", "UpToDate")
        await edit(crons, schedule="")
        await crons.kube.gone(Pod, poller["metadata"]["name"])


@pytest.mark.parametrize(
    "change", [{"metadata": {"annotations": {names.IMPORT_MEMBER: "b.vmdk"}}}, {"spec": {"storage": size("2Gi")}}]
)
async def test_another_disk_of_the_same_version_is_imported_beside_the_old_one(crons, change):
    kube = crons.kube
    async with crons.running():
        await crons.create(schedule="")
        await crons.imported(1)
        for kind in (DataVolume, Claim):  # As the first release made them.
            await kube.annotate(kind, named(1), {names.CRON_DISK: None})
        await edit(crons, template=change)
        claim = await kube.until(Claim, named((1, 1)))
        assert annotations(claim).get(names.IMPORT_MEMBER) == ("b.vmdk" if "metadata" in change else None)
        await crons.offers(1)
        await crons.work(named((1, 1)), "Succeeded")
        await crons.offers((1, 1))
        await crons.left((1, 1))
        await crons.says("UpToDate", "UpToDate")


def test_respelling_a_size_or_changing_the_retention_is_no_edit_of_the_template():
    respelled = cron_value(storage=size("1024Mi"), importsToKeep=1, retentionPolicy="None")
    assert edits.hashes(cron_value(storage=size("1Gi"))) == edits.hashes(respelled)


async def test_retention_applies_to_what_exists_even_if_the_cron_goes_before_it_is_followed(crons, monkeypatch):
    async def too_slow(*_):
        pass

    kube = crons.kube
    async with crons.running():
        await crons.create(schedule="", retentionPolicy="None")
        await crons.imported(1, 2)
        await edit(crons, importsToKeep=1)
        await crons.left(2)
        for step in ("relabel", "publish"):
            monkeypatch.setattr(publishing, step, too_slow)
        await edit(crons, retentionPolicy="All")
        await kube.delete(DataImportCron, "cron")
        for kind, name in ((DataSource, "os"), (DataVolume, named(2)), (Claim, named(2))):
            await kube.until(kind, name, lambda it: names.CRON_CLEANUP_LABEL not in it["metadata"]["labels"])


async def test_a_change_of_source_or_account_is_authorized_anew(crons):
    kube, far = crons.kube, await crons.kube.elsewhere()
    own, master = await kube.claim("own"), await far.claim("master")
    await let_clone(far, kube, "golden")
    async with crons.running():
        await crons.create(source={"pvc": {"namespace": kube.namespace, "name": "own"}})
        await kube.until(DataVolume, f"os-{uid(own)[:12]}")
        await edit(crons, template={"spec": {"source": {"pvc": {"namespace": far.namespace, "name": "master"}}}})
        await crons.says("Progressing", "NotAuthorized", ":default has insufficient")
        assert not await crons.names(DataVolume)
        await edit(crons, serviceAccountName="golden")
        await kube.until(DataVolume, f"os-{uid(master)[:12]}")


async def test_a_stored_etag_hash_is_relabelled_without_a_new_import(crons, caplog):
    kube = crons.kube
    polled = dict.fromkeys((names.DESIRED_DIGEST, names.POLLED_DIGEST), digest(1))
    stored = {**polled, names.IMPORT_VALIDATOR: "etag:1", names.NEXT_POLL: "2999-01-01T00:00:00Z"}
    await crons.create(source=HTTP, annotations=stored)
    claim = await kube.claim(named(1), labels=OURS, bound=True)
    async with crons.running():
        assert is_observed(await crons.offers(1))
        assert is_observed(await crons.says("UpToDate", "UpToDate"))
        assert not await crons.names(Pod)
        await crons.poll(1, validator="etag:1")
        version = f"version:{'1' * 64}"
        cron = await kube.until(
            DataImportCron, "cron", lambda it: it["status"]["currentImports"][0]["Digest"] == version
        )
        assert annotations(cron)[names.DESIRED_DIGEST] == version
        await crons.says("UpToDate", "UpToDate")
        await crons.volumes.until_a_restart_would_write_nothing(crons.running, caplog)
    assert [uid(each) for each in await kube.list(Claim)] == [uid(claim)]
    assert not await crons.names(DataVolume)
