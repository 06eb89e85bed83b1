"""An uninstall, and the prime that a CSI clone has in its source's namespace."""

from cdi_async.api import names
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim, PersistentVolume
from cdi_async.reconcilers import populator
from cdi_async.reconcilers.operator import primes
from cdi_async.runtime import Key
from tests.faults.clone_tokens import clone_token, signing_key
from tests.support.clones import pvc, storage
from tests.support.volumes import uid

# By the name of the target: whether the volume is handed over, and whether the prime is deleted.
FATES = {"filled": (True, True), "unfilled": (False, True), "deleted": (False, True), "unauthorized": (False, False)}


async def test_it_is_handed_over_or_deleted_and_a_reinstall_finishes_the_clone(site):
    kube, images, home = site.kube, site.images, site.volumes.home
    spec = storage("1Gi", storageClassName=await site.driver.storage_class("csi-clone"))
    golden, key = await site.driver.filled_claim(images, "golden", spec["storageClassName"]), await signing_key(home)
    async with site.clones.running(populator):
        for name in FATES:
            token = clone_token(key, pvc(images), kube, name)
            await site.volumes.data_volume(name, pvc(images), pvc=spec, annotations=token)
        made = {name: await site.prime_of(name) for name in FATES}
    async with site.driver.running():
        for name, prime in made.items():
            await images.until(Claim, prime, lambda it: it["status"]["phase"] == "Bound")
            await images.annotate(Claim, prime, {names.POD_PHASE: None if name == "unfilled" else "Succeeded"})
    await kube.delete(DataVolume, "deleted")
    await kube.delete(Claim, "deleted")
    await kube.annotate(DataVolume, "unauthorized", {names.CLONE_TOKEN: None})

    found = {}
    for name, prime in made.items():
        after = await primes.release(kube.client, Key(images.namespace, prime), home.namespace)
        holder = (await kube.get(PersistentVolume, after.spec.volume_name))["spec"]["claimRef"]
        found[name] = holder["name"] == name, after.terminating
        await kube.client.remove_finalizer(after, names.PRIME_FINALIZER)
    assert found == FATES

    async with site.running():
        for name in ("filled", "unfilled"):
            assert site.driver.ledger.data(uid(await site.filled(name))) == uid(golden)
