"""An administrator creates a clone in a tenant's namespace, and the tenant edits whatever the role `edit` allows."""

import json
from datetime import UTC, datetime
from types import SimpleNamespace

import msgspec
import pytest

from cdi_async.api import names
from cdi_async.api.core import Pod
from cdi_async.api.datasource import DataSource
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim
from cdi_async.clone.authorization import REQUESTER, service_account
from cdi_async.pki import tokens
from cdi_async.reconcilers import datasource, datavolume
from cdi_async.reconcilers.operator import rbac
from cdi_async.reconcilers.pvc import host_clone
from cdi_async.runtime import ForbiddenError
from tests.support.clones import pvc
from tests.support.kube import annotations
from tests.support.uploads import signing_key
from tests.support.volumes import uid

PIN, SIGNATURE, REFUSED = names.CLONE_SOURCE, names.CLONE_SOURCE_SIGNATURE, "CloneNotAuthorized"
REASON = f"{names.RUNNING_CONDITION}.reason"
OUR_EDIT_ROLE = next(each for each in rbac.objects("cdi") if each["metadata"]["name"] == f"{names.GROUP}:edit")


@pytest.fixture
async def tenant(clones):
    for name in ("golden", "private"):
        await clones.images.claim(name, bound=True)
    async with clones.user(*OUR_EDIT_ROLE["rules"], rbac.rule("", "persistentvolumeclaims pods", "*")) as user:
        yield user


def reference(kube):
    return {"kind": "DataSource", "namespace": kube.namespace, "name": "linux"}


def mounted(pod):
    return pod["spec"]["volumes"][0]["persistentVolumeClaim"]["claimName"]


async def stored_earlier(clones, name, home, pinned=None):
    """What the first release left for a DataSource that was not ready: a token for all of `images`, and a bare pin."""
    kube, images = clones.kube, clones.images
    grant = tokens.Grant.clone(tokens.CLAIMS, images.namespace, "", target_namespace=kube.namespace, target_name=name)
    admin = json.dumps({"username": "admin", "groups": ["system:masters"]})
    grant = msgspec.structs.replace(grant, params={**grant.params, REQUESTER: admin})
    notes = {names.CLONE_TOKEN: tokens.sign(grant, signing_key(), datetime.now(UTC))}
    notes |= {PIN: f"pvc {images.namespace}/{pinned}"} if pinned else {}
    volume = await clones.volumes.data_volume(name, None, sourceRef=reference(home), annotations=notes)
    if not pinned:
        return None
    owner = {"apiVersion": names.API_VERSION, "kind": "DataVolume", "name": name, "uid": uid(volume)}
    asked = {names.CLONE_REQUEST: f"{images.namespace}/{pinned}", names.CREATED_FOR_DATA_VOLUME: uid(volume)}
    return await kube.claim(name, annotations=asked, metadata={"ownerReferences": [{**owner, "controller": True}]})


async def test_a_pin_opens_only_what_the_data_source_has_named(clones, tenant):
    kube, images, volumes = clones.kube, clones.images, clones.volumes
    await kube.claim("mine", bound=True)
    async with clones.webhook(), volumes.running(datavolume, datasource):
        await volumes.data_volume("copy", None, sourceRef=reference(images))
        for wanted in (
            f"pvc {images.namespace}/private",
            f"snapshot {images.namespace}/x",
            f"pvc {kube.namespace}/mine",
        ):
            await tenant.annotate(DataVolume, "copy", {PIN: wanted, SIGNATURE: "é"})
            await kube.until(DataVolume, "copy", lambda it: PIN not in annotations(it))
        assert not await kube.get(Claim, "copy")
        with pytest.raises(ForbiddenError):
            await tenant.set_status(DataVolume, "copy", phase="Succeeded")

        await images.create(DataSource, "linux", spec={"source": pvc(images)})
        first = await kube.until(Claim, "copy")
        await tenant.annotate(DataVolume, "copy", {PIN: f"pvc {images.namespace}/private"})
        await kube.event("copy", "CloneRestarted")
        second = await kube.until(Claim, "copy", lambda it: uid(it) != uid(first))
    await images.patch(DataSource, "linux", {"spec": {"source": pvc(images, "later")}})
    async with clones.running():
        assert mounted(await clones.copy("copy", images)) == "golden"
        await volumes.phase("copy", "Succeeded")
    assert uid(await kube.get(Claim, "copy")) == uid(second)


async def test_a_tenants_data_source_cannot_choose_again_on_an_administrators_rights(clones, tenant):
    images, volumes = clones.images, clones.volumes
    await tenant.create(DataSource, "linux", spec={"source": pvc(images, "soon")})
    async with clones.webhook(), clones.running():
        await volumes.data_volume("copy", None, sourceRef=reference(tenant))
        await tenant.patch(DataSource, "linux", {"spec": {"source": pvc(images, "private")}})
        await volumes.says("copy", "Bound", REFUSED, f"does not cover pvc {images.namespace}/private")


async def test_an_earlier_token_completes_a_rightful_clone_and_no_other(clones, tenant):
    kube, images, volumes = clones.kube, clones.images, clones.volumes
    await clones.install_signing_key()
    await images.create(DataSource, "linux", spec={"source": pvc(images)})
    rightful = await stored_earlier(clones, "rightful", images, "golden")
    forged = await stored_earlier(clones, "forged", images, "private")
    await stored_earlier(clones, "unpinned", images, "private")
    await tenant.annotate(DataVolume, "unpinned", {PIN: None})
    async with volumes.running(host_clone):
        for name in ("forged", "unpinned"):
            await volumes.noted(name, {REASON: REFUSED})
    async with clones.running():
        signed = await kube.until(DataVolume, "rightful", lambda it: annotations(it)[SIGNATURE])
        again = await volumes.noted("forged", {names.CLONE_REQUEST: f"{images.namespace}/golden"})
        assert uid(again) != uid(forged)

        await images.patch(DataSource, "linux", {"spec": {"source": pvc(images, "later")}})
        await tenant.annotate(DataVolume, "unpinned", {key: annotations(signed)[key] for key in (PIN, SIGNATURE)})
        await kube.event("unpinned", "CloneRestarted")
        assert mounted(await clones.copy("rightful", images)) == "golden"
        await volumes.phase("rightful", "Succeeded")
    assert uid(await kube.get(Claim, "rightful")) == uid(rightful)


async def test_an_earlier_token_for_a_tenants_data_source_opens_only_what_the_namespace_may_clone(clones, tenant):
    await clones.install_signing_key()
    await stored_earlier(clones, "copy", tenant)
    await tenant.create(DataSource, "linux", spec={"source": pvc(clones.images)})
    async with clones.running():
        await clones.volumes.says("copy", "Bound", REFUSED, "may have been edited since")
        await clones.grant(SimpleNamespace(name=service_account(tenant.namespace).username))
        await tenant.label(DataVolume, "copy", {"look": "again"})
        await clones.kube.until(Claim, "copy")


async def test_a_source_pod_reads_only_the_claim_that_is_asked_for(clones, tenant):
    kube, volumes = clones.kube, clones.volumes
    for name in ("first", "second"):
        await kube.claim(name, bound=True)
    async with clones.running():
        await tenant.claim("plain", annotations={names.CLONE_REQUEST: f"{kube.namespace}/first"})
        sender = await clones.start_server("plain")
        await kube.until(Pod, sender, lambda it: mounted(it) == "first")
        await tenant.annotate(Claim, "plain", {names.CLONE_REQUEST: f"{kube.namespace}/second"})
        await kube.until(Pod, sender, lambda it: mounted(it) == "second")

        await volumes.data_volume("copy", pvc(kube, "first"))
        await kube.until(Claim, "copy")
    async with volumes.running(host_clone):
        sender = await clones.start_server("copy")
        await kube.until(Pod, sender)
        await tenant.annotate(Claim, "copy", {names.CLONE_REQUEST: f"{kube.namespace}/second"})
        await volumes.noted("copy", {f"{names.SOURCE_RUNNING_CONDITION}.reason": "ErrRequestEdited"})
        assert not await kube.get(Pod, sender)


async def test_a_claim_that_only_says_it_has_no_room_makes_no_copy_give_way(clones, tenant):
    kube = clones.kube
    asks = {names.CLONE_REQUEST: f"{kube.namespace}/golden"}
    starved = {f"{names.SOURCE_RUNNING_CONDITION}.reason": "ErrExceededQuota", names.FATAL_ERROR: "true"}
    await kube.claim("golden", bound=True)
    await tenant.claim("a-pretender", annotations=asks | starved)
    await kube.claim("copy", annotations=asks)
    async with clones.running():
        sender = await clones.start_server("copy")
        await kube.until(Pod, sender)
        for lack in ("Insufficient cpu", "Insufficient memory"):
            no_room = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": lack}
            await kube.set_status(Pod, sender, conditions=[no_room])
            await kube.event("copy", "Unschedulable", lack)


async def test_a_source_that_failed_for_good_is_not_said_to_be_on_its_way(clones):
    kube = clones.kube
    await kube.claim("golden", annotations={names.IMPORT_ENDPOINT: "http://example.com/a"}, bound=True)
    async with clones.running():
        await clones.volumes.data_volume("copy", pvc(kube))
        await clones.volumes.says("copy", "Bound", "CloneSourceNotReady", "still being filled")
        await kube.annotate(Claim, "golden", {names.FATAL_ERROR: "true"})
        await clones.volumes.says("copy", "Bound", "CloneSourceNotReady", "failed for good. Create the source anew")
