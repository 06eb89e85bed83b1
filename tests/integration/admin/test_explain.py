"""`explain` and `status` over what the real controllers have written, with the kubelet played by the test."""

import io
import json
from datetime import UTC, datetime, timedelta

import pytest
from rich.console import Console

from cdi_async.admin import status
from cdi_async.admin.explain import blocker, draw, explain, parse_subject
from cdi_async.api import names
from cdi_async.api.core import ConfigMap, Event, Secret
from cdi_async.api.dataimportcron import DataImportCron
from cdi_async.api.datasource import DataSource
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim
from cdi_async.errors import UserError
from cdi_async.reconcilers import dataimportcron, datasource, datavolume
from cdi_async.reconcilers.pvc import imports, upload
from cdi_async.runtime import Key, connect
from cdi_async.transfer import worker_log
from tests.support.program import CDI_ASYNC, run, started
from tests.support.volumes import HTTP, size
from tests.support.waiting import eventually

URL = HTTP["http"]["url"]
HOSTILE = "[red]:smile:\x1b[2J\nforged"


@pytest.fixture
def logs(monkeypatch):
    """The lines of every worker's `current` and `previous` run. There is no kubelet to serve them."""
    lines = {"current": [], "previous": []}

    async def read_log(client, claim, *, timestamps, previous=False):
        return "\n".join(lines["previous" if previous else "current"]).encode()

    monkeypatch.setattr(worker_log, "read_log", read_log)
    return lines


def stamp(minutes_ago=0):
    return f"{datetime.now(UTC) - timedelta(minutes=minutes_ago):%Y-%m-%dT%H:%M:%SZ}"


def moved(minutes_ago=0):
    line = {"progress": 25.0, "doneBytes": 10**9, "totalBytes": 4 * 10**9, "bytesPerSecond": 20 * 10**6}
    return f"{stamp(minutes_ago)} {json.dumps(line)}"


async def chain(kube, subject, client=None):
    kind, name = parse_subject(subject)
    return await explain(client or kube.client, kind, Key(kube.namespace, name))


async def blocked_at(kube, subject, kind, name, text=""):
    async def look():
        link = await chain(kube, subject)
        cause = blocker(link)
        assert cause, link
        assert (cause.kind, cause.name.removeprefix(f"{kube.namespace}/")) == (kind, name), link
        assert text in cause.problem, link
        return link

    return await eventually(look)


def printed(renderable):
    console = Console(file=io.StringIO(), width=1000)
    console.print(renderable)
    return console.file.getvalue()


async def test_the_mark_moves_along_an_import_as_each_cause_is_removed(volumes):
    kube = volumes.kube
    await volumes.data_volume("disk", {"http": {"url": URL, "secretRef": "login"}})
    await blocked_at(kube, "dv/disk", "DataVolume", "disk", "No controller")
    async with volumes.running():
        await blocked_at(kube, "dv/disk", "Secret", "login", f"does not exist in namespace {kube.namespace}")
        await kube.create(Secret, "login")
        await blocked_at(kube, "pvc/disk", "PersistentVolumeClaim", "disk", "Pending")
        await kube.bind("disk")
        await volumes.kubelet.report("importer-disk", "Pending", {"waiting": {"reason": "ErrImagePull"}})
        await blocked_at(kube, "dv/disk", "Pod", "importer-disk", "failed to pull image")
        await volumes.kubelet.crash("importer-disk", f"{URL} answered HTTP 404")
        link = await blocked_at(kube, "dv/disk", "Source", URL, "HTTP 404")
        assert printed(draw(link)).count("HTTP 404") == 1
        await volumes.kubelet.crash("importer-disk", "DataVolume too small to contain image", restarts=2)
        await blocked_at(kube, "dv/disk", "PersistentVolumeClaim", "disk", "too small")
        await volumes.kubelet.finish("importer-disk")
        await volumes.phase("disk", "Succeeded")
    assert printed(draw(await chain(kube, "dv/disk"))).endswith("Nothing blocks it.\n")


async def test_a_clone_leads_through_its_data_source_and_cron_to_the_cause(volumes):
    kube = volumes.kube
    source = {"http": {"url": URL, "certConfigMap": "ca"}}
    template = {"spec": {"source": source, "pvc": {"accessModes": ["ReadWriteOnce"], **size("1Gi")}}}
    await kube.create(
        DataImportCron, "cron", spec={"schedule": "@daily", "managedDataSource": "os", "template": template}
    )
    await volumes.data_volume("vm", None, sourceRef={"kind": "DataSource", "name": "os"})
    async with volumes.running(datavolume, imports, datasource, dataimportcron):
        for subject in ("dic/cron", "datasource/os", "dv/vm"):
            await kube.until(DataSource, "os")
            await blocked_at(kube, subject, "ConfigMap", "ca", "does not exist")

        async def rows():
            return {row.name: row for row in await status.transfers(kube.client, kube.namespace) if row.reason}

        async def both_say_why():
            found = await rows()
            return len(found) == 2 and "ConfigMap ca" in found["dic/cron"].reason and found["dv/vm"].work == "clone"

        await eventually(both_say_why)
        await kube.create(ConfigMap, "ca")
        cron = await kube.get(DataImportCron, "cron")
        poller = f"poller-cron-{cron['metadata']['uid'][:8]}"
        await volumes.kubelet.finish(poller, {"result": "complete", "version": {"digest": "sha256:" + "a" * 64}})
        await blocked_at(kube, "dv/vm", "PersistentVolumeClaim", "os-" + "a" * 12, "Pending")


async def test_a_clone_names_its_source_claim_or_source_pod(volumes):
    kube = volumes.kube
    await volumes.data_volume("copy", {"pvc": {"namespace": kube.namespace, "name": "original"}})
    async with volumes.running(datavolume):
        await blocked_at(kube, "dv/copy", "PersistentVolumeClaim", "original", "doesn't exist")
    await kube.claim("original", bound=True)
    annotations = {
        names.CLONE_REQUEST: f"{kube.namespace}/original",
        names.UPLOAD_POD_NAME: "cdi-upload-bare",
        f"{names.RUNNING_CONDITION}.reason": "Pod is running",
        f"{names.SOURCE_RUNNING_CONDITION}.reason": "Unschedulable",
        f"{names.SOURCE_RUNNING_CONDITION}.message": "Source pod x: Worker pod cannot be scheduled",
    }
    uid = (await kube.claim("bare", annotations=annotations, bound=True))["metadata"]["uid"]
    await blocked_at(kube, "pvc/bare", "Pod", f"{uid}-source-pod", "cannot be scheduled")


async def test_a_chain_ends_at_a_circle_and_at_what_may_not_be_read(volumes, tmp_path):
    kube = volumes.kube
    await kube.create(DataSource, "self", spec={"source": {"dataSource": {"namespace": "", "name": "self"}}})
    await blocked_at(kube, "das/self", "DataSource", "self", "depends on itself")
    await kube.claim("bare", annotations={names.IMPORT_ENDPOINT: URL, names.IMPORT_SECRET: "login"}, bound=True)
    rules = [{"apiGroups": [""], "resources": ["persistentvolumeclaims"], "verbs": ["get"]}]
    async with connect(await kube.kubeconfig_with(rules, tmp_path / "viewer")) as viewer:

        async def look():
            try:
                return printed(draw(await chain(kube, "pvc/bare", viewer)))
            except UserError:  # The new rights take a moment.
                return None

        text = await eventually(look)
    assert f"Secret {kube.namespace}/login  you may not read it" in text
    assert text.endswith("Nothing that could be read blocks it.\n")


async def test_a_volume_that_cannot_grow_does_not_block_those_who_use_it(volumes):
    kube = volumes.kube
    await volumes.data_volume("disk")
    refused = {"type": "Resized", "status": "False", "reason": "ExpansionRefused", "message": "It cannot grow."}
    await kube.set_status(DataVolume, "disk", phase="Succeeded", conditions=[refused])
    ready = {"conditions": [{"type": "Ready", "status": "True"}]}
    await kube.create(DataSource, "os", spec={"source": {"pvc": {"namespace": "", "name": "disk"}}}, status=ready)
    await blocked_at(kube, "dv/disk", "PersistentVolumeClaim", "disk", "cannot grow")
    assert blocker(await chain(kube, "das/os")) is None


async def test_status_shows_rate_and_time_left_of_what_is_unfinished(volumes, logs):
    async def shown():
        rows = await status.transfers(kube.client, kube.namespace)
        return [(row.name, row.work, row.phase, row.progress, row.rate, row.left) for row in rows]

    async def settled():
        logs["current"] = [moved()]
        assert await shown() == [
            ("dv/moving", "http", "ImportInProgress", "25.00%", "20.0 MB/s", "2m30s"),
            ("pvc/bare", "upload", "", "", "", ""),
        ]
        return True

    kube = volumes.kube
    await kube.claim("ordinary")
    await kube.claim("bare", annotations={names.UPLOAD_TARGET: ""})
    async with volumes.running(datavolume, imports):
        for name in ("moving", "done"):
            await volumes.data_volume(name)
            await kube.bind(name)
        await volumes.kubelet.run("importer-moving")
        await volumes.kubelet.finish("importer-done")
        await eventually(settled)
    logs["current"] = [moved(minutes_ago=3)]
    assert (await shown())[0] == ("dv/moving", "http", "ImportInProgress", "25.00%", "", "")
    assert "1.0 GB, no progress since" in printed(draw(await chain(kube, "dv/moving")))


async def test_a_failed_upload_shows_until_another_begins(volumes, logs):
    async def said():
        (row,) = await status.transfers(kube.client, kube.namespace)
        cause = blocker(await chain(kube, "pvc/disk"))
        assert row.reason == (cause.problem if cause else "")
        return row.reason, row.rate

    kube = volumes.kube
    running = {names.UPLOAD_POD_NAME: "cdi-upload-disk", f"{names.RUNNING_CONDITION}.reason": "Pod is running"}
    await kube.claim("disk", annotations={names.UPLOAD_TARGET: "", names.POD_RESTARTS: "1", **running}, bound=True)
    await eventually(lambda: status.transfers(kube.client, kube.namespace))
    failed = f'{stamp()} {{"message": "The upload failed: It is a web page."}}'
    refused = "The upload failed: It is a web page. The volume waits for another upload.", ""
    for current, previous, expected in (
        ([], [moved()], ("", "")),
        ([moved(), failed], [], refused),
        ([], [failed], refused),
        ([failed, moved()], [failed], ("", "20.0 MB/s")),
    ):
        logs.update(current=current, previous=previous)
        assert await said() == expected

    await kube.annotate(Claim, "disk", {names.UPLOAD_LAST_FAILURE: "It was lost with its pod."})
    logs.update(current=[], previous=[])
    await blocked_at(kube, "pvc/disk", "Source", "upload", "It was lost with its pod.")
    logs["current"] = [moved()]
    assert await said() == ("", "20.0 MB/s")


async def test_a_rejected_write_shows_while_it_is_current(volumes):
    async def warn(name, uid, minutes_ago):
        about = {"kind": "PersistentVolumeClaim", "namespace": kube.namespace, "name": "disk", "uid": uid}
        fields = {"type": "Warning", "reason": "ErrUpdatingClaim", "message": "Its annotations are too long."}
        await kube.create(Event, name, involvedObject=about, lastTimestamp=stamp(minutes_ago), **fields)

    kube = volumes.kube
    uid = (await kube.claim("disk", annotations={names.IMPORT_ENDPOINT: URL}, bound=True))["metadata"]["uid"]
    await kube.patch(Claim, "disk", {"metadata": {"managedFields": [{}]}})  # The test's client has our name.
    await warn("old", uid, 10)
    await warn("namesake", "another-uid", 0)
    assert blocker(await chain(kube, "pvc/disk")) is None
    await warn("current", uid, 5)
    await blocked_at(kube, "pvc/disk", "Updates of", "disk", "Its annotations are too long.")
    accepted = {"manager": "cdi-async", "operation": "Update", "apiVersion": "v1", "time": stamp(1)}
    accepted |= {"fieldsType": "FieldsV1", "fieldsV1": {"f:spec": {"f:accessModes": {}}}}
    await kube.patch(Claim, "disk", {"metadata": {"managedFields": [accepted]}})
    assert blocker(await chain(kube, "pvc/disk")) is None


async def test_advice_that_was_followed_is_not_repeated(volumes):
    async def reported(*conditions):
        listed = [
            {"type": type_, "status": "False", "reason": reason, "message": text} for type_, reason, text in conditions
        ]
        await kube.set_status(DataVolume, "disk", phase="ImportInProgress", conditions=listed)

    kube = volumes.kube
    await volumes.data_volume("disk")
    await reported(("Running", "FailedMount", f"Secret login does not exist in namespace {kube.namespace}. Create it"))
    await blocked_at(kube, "dv/disk", "DataVolume", "disk", "Create it")
    await kube.create(Secret, "login")
    await blocked_at(kube, "dv/disk", "DataVolume", "disk", "Secret login was missing, and exists now")

    too_small = "Running", "Error", "DataVolume too small to contain image: ask for at least 2Gi."
    refused = "Resized", "ExpansionRefused", "It cannot grow."
    await reported(too_small, refused)
    link = await blocked_at(kube, "dv/disk", "PersistentVolumeClaim", "disk", "It cannot grow. This one is not filled")
    assert "ask for" not in printed(draw(link))
    await reported(("Running", "Error", "HTTP 404. Check the URL."), refused)
    text = printed(draw(await chain(kube, "dv/disk")))
    assert "It cannot grow." in text
    assert "Check the URL. The source can be corrected in the DataVolume" in text

    annotations = {
        f"{names.RUNNING_CONDITION}.reason": too_small[1],
        f"{names.RUNNING_CONDITION}.message": too_small[2],
    }
    await kube.claim("bare", size="2Gi", annotations={names.IMPORT_ENDPOINT: URL, **annotations}, bound=True)
    await kube.set_status(Claim, "bare", capacity={"storage": "1Gi"})
    await blocked_at(kube, "pvc/bare", "PersistentVolumeClaim", "bare", "raised to 2Gi, but the volume has yet to grow")


async def test_an_unreadable_data_volume_hides_no_other(volumes, monkeypatch):
    async def as_stored_under_a_looser_schema(*arguments, **options):
        return (await request(*arguments, **options)).replace(b'"claimName":"odd"', b'"claimName":7')

    async def rows():
        found = await status.transfers(kube.client, kube.namespace)
        return [row.phase for row in found] == ["", "Unreadable"] and found

    kube, request = volumes.kube, volumes.kube.client.transport.request
    await volumes.data_volume("good")
    await volumes.data_volume("odd")
    await kube.set_status(DataVolume, "odd", claimName="odd")
    monkeypatch.setattr(kube.client.transport, "request", as_stored_under_a_looser_schema)
    good, odd = await eventually(rows)
    assert (good.name, odd.name, "status.claimName" in odd.reason) == ("dv/good", "dv/odd", True)
    await blocked_at(kube, "dv/odd", "DataVolume", "odd", odd.reason)


async def test_the_commands_print_users_text_as_text(volumes):
    kube = volumes.kube
    where = ("-n", kube.namespace, "--kubeconfig", kube.sandbox.kubeconfig)
    async with volumes.running(datavolume, imports, upload):
        await volumes.data_volume("disk", {"http": {"url": "https://me:hidden@images.example.com/a?token=hidden"}})
        await kube.bind("disk")
        await volumes.kubelet.crash("importer-disk", HOSTILE)
        await volumes.says("disk", "Running", "Error")
        code, output = await run(*CDI_ASYNC, "explain", "datavolume.cdi.kubevirt.io/disk", *where)
        assert (code, "hidden" in output, r"[red]:smile:\x1b[2J\nforged" in output) == (0, False, True), output
        async with started(*CDI_ASYNC, "status", "--watch", *where) as watching:
            await watching.says(r"[red]:smile:\x1b[2J\nforged")
            await volumes.kubelet.finish("importer-disk")
            await watching.says("Succeeded")
            watching.process.terminate()
            assert await watching.ended() == 0
    with pytest.raises(UserError, match="DataVolume 'other' does not exist in namespace"):
        await chain(kube, "dv/other")


@pytest.mark.parametrize("words", [("DV/a",), ("datavolumes", "a"), ("datavolumes.v1beta1.cdi.kubevirt.io/a",)])
def test_kubectls_spellings_are_understood(words):
    assert parse_subject(*words) == (DataVolume, "a")
    assert parse_subject("persistentvolumeclaim/a.b") == (Claim, "a.b")


@pytest.mark.parametrize("subject", ["a", "dv/", "pod/a", "dv/ns/a", "dv.other.io/a"])
def test_anything_else_is_refused_with_the_right_form(subject):
    with pytest.raises(UserError, match="Write dv/NAME"):
        parse_subject(subject)
