"""Clones across namespaces, with the real webhook in front of the real API server."""

import base64
import json
from datetime import UTC, datetime, timedelta

import aiohttp
import pytest

from cdi_async.api import names
from cdi_async.api.core import Pod, Secret
from cdi_async.api.datasource import DataSource
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim
from cdi_async.pki import tokens
from cdi_async.reconcilers.operator.rbac import rule
from cdi_async.runtime import ApiError, ForbiddenError
from tests.support.clones import pvc, storage
from tests.support.kube import annotations, unique
from tests.support.uploads import signing_key
from tests.support.volumes import uid

TOKEN = names.CLONE_TOKEN
REFUSED = "CloneNotAuthorized"


def create(user, name, source=None, *, reference=None, **metadata):
    origin = {"sourceRef": {"kind": "DataSource", **reference}} if reference else {"source": source}
    return user.create(DataVolume, name, spec={**origin, "pvc": storage("1Gi")}, **metadata)


def grant_in(volume):
    return tokens.verify(annotations(volume)[TOKEN], signing_key().public_key(), datetime.now(UTC))


async def token_from_a_made_up_review(clones, name):
    volume = {"metadata": {"name": name}, "spec": {"source": pvc(clones.images)}}
    admin = {"username": "admin", "groups": ["system:masters"]}
    request = {
        "uid": "1",
        "operation": "CREATE",
        "namespace": clones.kube.namespace,
        "userInfo": admin,
        "object": volume,
    }
    url = f"https://localhost:{clones.port}/datavolume-mutate"
    async with aiohttp.ClientSession() as http:
        answer = await http.post(url, json={"request": request}, ssl=clones.uploads.public.trust())
        (operation,) = json.loads(base64.b64decode((await answer.json())["response"]["patch"]))
    return operation["value"][TOKEN]


async def test_admission_asks_for_the_right_to_read_the_source(clones):
    images = clones.images
    snapshot = {"snapshot": {"namespace": images.namespace, "name": "golden"}}
    linux = {"namespace": images.namespace, "name": "linux"}
    async with clones.webhook(), clones.user() as user:

        async def refused(*source, namespace=images.namespace, **options):
            text = f"User {user.name} has insufficient permissions in clone source namespace {namespace}"
            with pytest.raises(ForbiddenError, match=text):
                await create(user, unique("copy"), *source, **options)

        await refused(pvc(images))
        await refused(reference=linux)
        await refused({"pvc": {"namespace": "absent", "name": "golden"}}, namespace="absent")
        await user.create(DataSource, "mine", spec={"source": pvc(images)})
        await user.create(DataSource, "hop", spec={"source": {"dataSource": {"namespace": "", "name": "mine"}}})
        await refused(reference={"name": "hop"})
        for waiver in (names.PRE_POPULATED, names.CHECK_STATIC_VOLUME):
            assert TOKEN not in annotations(await create(user, unique("copy"), pvc(images), annotations={waiver: "x"}))

        await clones.grant(user, rule("", "pods", "create"))
        generated = await create(user, "", pvc(images), metadata={"generateName": "vm-"})
        assert grant_in(generated).params["targetName"] == generated["metadata"]["name"] != "vm-"
        await refused(snapshot)
        await clones.revoke(user)
        await clones.grant(user, rule("", "pods pvcs", "create"))
        assert grant_in(await create(user, "restore", snapshot)).resource == tokens.SNAPSHOTS

        await clones.revoke(user)
        await clones.grant(user, rule(names.GROUP, "datavolumes/source", "create", "golden"))
        assert grant_in(await create(user, "through", reference={"name": "hop"})).name == "golden"
        await refused(pvc(images, "other"))
        await refused(reference=linux)

    with pytest.raises(ApiError, match="failed calling webhook"):
        await create(clones.kube, "closed", pvc(images))
    await create(clones.kube, "near", pvc(clones.kube))
    await clones.volumes.data_volume("import")
    await clones.kube.label(DataVolume, "restore", {"still": "editable"})


async def test_a_token_that_a_user_supplies_is_never_stored(clones):
    source, waived = pvc(clones.images), {names.CHECK_STATIC_VOLUME: "true"}
    await clones.images.claim("golden", bound=True)
    async with clones.webhook(), clones.user() as user, clones.running():
        token = await token_from_a_made_up_review(clones, "copy")
        with pytest.raises(ForbiddenError):
            await create(user, "copy", source, annotations={TOKEN: token})
        assert TOKEN not in annotations(await create(user, "copy", source, annotations={TOKEN: token, **waived}))
        assert TOKEN not in annotations(await user.annotate(DataVolume, "copy", {TOKEN: token}))
        by_status = await user.patch(DataVolume, "copy", {"metadata": {"annotations": {TOKEN: token}}}, "status")
        assert TOKEN not in annotations(by_status)
        await clones.volumes.says("copy", "Bound", REFUSED, "no clone token")

        await create(user, "near", pvc(user), annotations={TOKEN: await token_from_a_made_up_review(clones, "near")})
        with pytest.raises(ApiError, match="Cannot update DataVolume Spec"):
            await user.patch(DataVolume, "near", {"spec": {"source": source}})

        rightful = annotations(await create(clones.kube, "rightful", pvc(clones.images, "other")))[TOKEN]
        for edit in (await token_from_a_made_up_review(clones, "rightful"), None):
            assert annotations(await user.annotate(DataVolume, "rightful", {TOKEN: edit}))[TOKEN] == rightful
    assert not await clones.kube.list(Claim)


async def test_the_controller_takes_no_token_that_was_made_for_something_else(clones):
    """There is no webhook here, so the tokens are stored as they come."""
    kube, images, now = clones.kube, clones.images, datetime.now(UTC)
    await images.claim("golden", bound=True)
    await clones.install_signing_key()

    def token(target, namespace=kube.namespace, source="golden", resource=tokens.CLAIMS, at=now):
        grant = tokens.Grant.clone(resource, images.namespace, source, target_namespace=namespace, target_name=target)
        return tokens.sign(grant, signing_key(), at, timedelta(hours=1))

    useless = {
        "copied": token("rightful"),
        "moved": token("moved", namespace="elsewhere"),
        "retargeted": token("retargeted", source="other"),
        "nameless": token("nameless", source=""),
        "snapshot": token("snapshot", resource=tokens.SNAPSHOTS),
        "old": token("old", at=now - timedelta(hours=2)),
        "forged": token("forged").rpartition(".")[0] + "." + token("other").rpartition(".")[2],
        "upload": tokens.sign(tokens.Grant.upload(images.namespace, "golden"), signing_key(), now),
    }
    async with clones.running():
        for name, value in {**useless, "rightful": token("rightful")}.items():
            await create(kube, name, pvc(images), annotations={TOKEN: value})
        for name in useless:
            await clones.volumes.says(name, "Bound", REFUSED)
        assert TOKEN not in annotations(await kube.until(Claim, "rightful"))
    assert len(await kube.list(Claim)) == 1


async def test_nothing_on_a_claim_opens_another_namespace(clones):
    kube, images = clones.kube, clones.images
    for name in ("golden", "private"):
        await images.claim(name, bound=True)
    async with clones.webhook(), clones.user() as user:
        await clones.grant(user, rule(names.GROUP, "datavolumes/source", "create", "golden"))
        await user.create(DataSource, "mine", spec={"source": pvc(images)})
        rightful = await create(user, "rightful", pvc(images))
        await create(user, "repinned", reference={"name": "mine"})
        await user.annotate(DataVolume, "repinned", {names.CLONE_SOURCE: f"pvc {images.namespace}/private"})
        owner = {"apiVersion": names.API_VERSION, "kind": "DataVolume", "name": "rightful", "controller": True}
        owned = {"ownerReferences": [{**owner, "uid": uid(rightful)}]}
        for name, source, metadata in (
            ("bare", "golden", {}),
            ("borrowed", "golden", owned),
            ("rightful", "private", owned),
        ):
            asks = {names.CLONE_REQUEST: f"{images.namespace}/{source}", TOKEN: annotations(rightful)[TOKEN]}
            await user.claim(name, annotations=asks, metadata=metadata, bound=True)
        async with clones.running():
            for name in ("bare", "borrowed", "rightful"):
                await clones.volumes.noted(name, {f"{names.RUNNING_CONDITION}.reason": REFUSED})
            await clones.volumes.says("repinned", "Bound", REFUSED, "does not cover pvc")
    assert await images.list(Pod) == await kube.list(Pod) == []


async def test_a_permitted_clone_borrows_nothing_in_the_source_namespace_and_leaves_nothing(clones):
    kube, images, volumes = clones.kube, clones.images, clones.volumes
    linux = {"namespace": images.namespace, "name": "linux"}
    notes = {"k8s.v1.cni.cncf.io/networks": "private", names.POD_PRIORITY_CLASS: "system-node-critical"}
    wishes = {"labels": {"role": "database"}, "annotations": notes}
    async with clones.webhook(), clones.user() as user, clones.running():
        await clones.grant(user)
        spec = {"sourceRef": {"kind": "DataSource", **linux}, "pvc": storage("1Gi"), "serviceAccountName": "admin"}
        await user.create(DataVolume, "copy", spec=spec, **wishes)
        await volumes.says("copy", "Bound", "DataSourceNotFound")
        await images.claim("golden", bound=True)
        await images.create(DataSource, "linux", spec={"source": pvc(images)})
        sender = await clones.copy("copy", images)
        assert "role" not in sender["metadata"]["labels"]
        assert "k8s.v1.cni.cncf.io/networks" not in annotations(sender)
        assert sender["spec"].get("serviceAccountName", "default") == "default"
        assert "priorityClassName" not in sender["spec"]
        await volumes.phase("copy", "Succeeded")
        await clones.nothing_is_left()

        await create(user, "abandoned", pvc(images))
        await images.until(Secret, await clones.start_server("abandoned"))
        assert (await kube.get(Claim, "abandoned"))["metadata"]["finalizers"] == [names.CLAIM_FINALIZER]
        await user.create(DataVolume, "measured", spec={"source": pvc(images), "storage": storage()})
        await kube.until(
            DataVolume, "measured", lambda it: it["metadata"]["finalizers"] == [names.DATA_VOLUME_FINALIZER]
        )
        for kind, name in ((DataVolume, "measured"), (DataVolume, "abandoned"), (Claim, "abandoned")):
            await user.delete(kind, name)
            await kube.gone(kind, name)
        await clones.nothing_is_left()

        await clones.revoke(user)
        await user.delete(Claim, "copy")
        await volumes.says("copy", "Bound", REFUSED, f"User {user.name} has insufficient permissions")


async def test_a_data_source_that_comes_to_lead_further_than_was_authorized_is_not_followed(clones):
    await clones.images.claim("golden", bound=True)
    async with clones.webhook(), clones.user() as user, clones.running():
        await create(user, "copy", reference={"name": "mine"})
        await user.create(DataSource, "mine", spec={"source": pvc(clones.images)})
        await clones.volumes.says("copy", "Bound", REFUSED, "Create the DataVolume anew")


async def test_a_source_pod_is_removed_even_if_its_claim_went_without_the_finalizer(clones):
    kube, images = clones.kube, clones.images
    await images.claim("golden", bound=True)
    async with clones.webhook():
        await create(kube, "copy", pvc(images))
    async with clones.running():
        await images.until(Secret, await clones.start_server("copy"))
    await kube.patch(Claim, "copy", {"metadata": {"finalizers": None}})
    for kind in (DataVolume, Claim):
        await kube.delete(kind, "copy")
    async with clones.running():
        await clones.nothing_is_left()
