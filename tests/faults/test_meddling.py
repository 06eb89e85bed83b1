"""People edit claims and pods in the middle of a transfer."""

import pytest

from cdi_async.api import names
from cdi_async.api.core import Pod
from cdi_async.api.storage import Claim
from cdi_async.reconcilers.pvc import imports, upload
from cdi_async.runtime import ApiError
from tests.support.crashes import Fuse, install_fuses, mortal
from tests.support.kube import annotations, idle
from tests.support.waiting import eventually

IMPORT = {names.IMPORT_ENDPOINT: "http://example.com/a.img"}
UPLOAD = {names.UPLOAD_TARGET: ""}
IMPORTER, SERVER = "importer-disk", "cdi-upload-disk"


async def assert_rests(volumes):
    """Two controllers that undo each other's work write as soon as they start."""
    before = await volumes.versions(Claim)
    async with volumes.running(imports, upload) as manager:
        await idle(manager)
    assert await volumes.versions(Claim) == before


async def test_a_second_request_leaves_the_running_one_in_peace(volumes):
    kube = volumes.kube
    async with volumes.running(imports, upload):
        await kube.claim("disk", annotations=IMPORT, bound=True)
        await volumes.kubelet.run(IMPORTER)
        await volumes.noted("disk", {names.POD_PHASE: "Running"})
        await kube.annotate(Claim, "disk", UPLOAD)
        await kube.event("disk", "ErrConflictingRequests", "both import and upload")
    await assert_rests(volumes)


async def test_an_upload_that_was_called_off_does_not_fight_the_import_after_it(volumes):
    kube = volumes.kube
    async with volumes.running(imports, upload):
        await kube.claim("disk", annotations=UPLOAD, bound=True)
        await kube.until(Pod, SERVER)
        await kube.annotate(Claim, "disk", {names.UPLOAD_TARGET: None, **IMPORT})
        await volumes.kubelet.run(IMPORTER)
        await volumes.noted("disk", {names.POD_PHASE: "Running", names.UPLOAD_POD_NAME: None})
    await assert_rests(volumes)
    assert annotations(await kube.get(Claim, "disk"))[names.POD_READY] == "true"


async def test_a_worker_that_still_runs_on_a_filled_claim_is_not_retained(volumes):
    async with volumes.running(imports):
        await volumes.kube.claim("disk", annotations={**IMPORT, names.RETAIN_POD: "true"}, bound=True)
        await volumes.kubelet.run(IMPORTER)
    await volumes.kube.annotate(Claim, "disk", {names.POD_PHASE: "Succeeded"})
    async with volumes.running(imports):
        await volumes.kube.gone(Pod, IMPORTER)


async def test_a_claim_that_is_being_deleted_under_a_transfer_says_so(volumes):
    kube = volumes.kube
    async with volumes.running():
        await volumes.data_volume("disk")
        await kube.bind("disk")
        await volumes.kubelet.run(IMPORTER)
        await kube.patch(Claim, "disk", {"metadata": {"finalizers": ["example.com/hold"]}})
        await kube.delete(Claim, "disk")
        await volumes.says("disk", "Running", "ErrResourceMarkedForDeletion", 'Resource "disk" marked for deletion')
        await kube.patch(Claim, "disk", {"metadata": {"finalizers": None}})


@pytest.mark.parametrize("label", [names.APP_LABEL, names.ROLE_LABEL])
async def test_a_worker_that_has_lost_its_labels_is_named(volumes, label):
    async with volumes.running():
        await volumes.data_volume("disk")
        pod = await volumes.kube.until(Pod, IMPORTER)
        await volumes.kube.label(Pod, IMPORTER, {label: None})
        await volumes.says("disk", "Running", "ErrStartingPod", f"Pod {IMPORTER} has lost the labels")
        await volumes.kube.delete(Pod, IMPORTER)
        await volumes.kubelet.replaced(pod)


async def test_servers_whose_deadline_passes_at_once_are_not_replaced_in_a_loop(volumes):
    """As on a node whose clock is far ahead."""
    passed = {"result": "deadline", "deadlinePassed": True}
    async with volumes.running(upload):
        await volumes.kube.claim("disk", annotations=UPLOAD, bound=True)
        second = await volumes.kubelet.replaced(await volumes.kubelet.finish(SERVER, passed))
    assert second["metadata"]["annotations"][names.POD_REPLACEMENTS] == "1"  # Which is what earns a pause.


async def test_a_worker_that_is_created_late_cannot_start_on_a_filled_claim(volumes, monkeypatch):
    """A leader freezes just before its create, another fills the claim, and the create lands with nobody running."""
    install_fuses(monkeypatch)
    kube, late = volumes.kube, []

    def judge(method, path, body):
        if method == "POST" and path.endswith("/pods"):
            late.append(body)
            return Fuse(0)
        return None

    await kube.claim("disk", annotations=IMPORT, bound=True)
    async with mortal(volumes.running(imports, drain=0), judge):
        await eventually(lambda: late)
    async with volumes.running(imports):
        await volumes.kubelet.finish(IMPORTER)
        await kube.gone(Pod, IMPORTER)
    await kube.client.create(Pod, late[0])
    binding = {"metadata": {"name": IMPORTER}, "target": {"name": "node"}}
    with pytest.raises(ApiError, match="schedulingGates"):
        await kube.client.request("POST", Pod.kind.path(kube.namespace, IMPORTER, "binding"), binding)
    async with volumes.running(imports):
        await kube.gone(Pod, IMPORTER)
