"""A namespace in which things are edited at random, beside objects that are nobody's business."""

import asyncio
from contextlib import suppress

from cdi_async.api import names
from cdi_async.api.cdiconfig import CDIConfig
from cdi_async.api.core import ConfigMap, Pod, Secret, Service
from cdi_async.api.dataimportcron import DataImportCron
from cdi_async.api.datasource import DataSource
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.populators import SOURCE_KINDS
from cdi_async.api.storage import Claim, StorageClass, VolumeSnapshot, VolumeSnapshotContent
from cdi_async.api.storageprofile import StorageProfile
from cdi_async.runtime import RequestError
from tests.faults.clone_tokens import clone_token, signing_key
from tests.support.clones import pvc, snapshot, storage
from tests.support.crons import cron_spec
from tests.support.kube import annotations, condition
from tests.support.stand_in import ENDLESS, FATAL, FATE, NEEDS_SCRATCH
from tests.support.volumes import HTTP, size, uid

DISKS = [f"disk-{number}" for number in range(8)]
CLONES = [f"clone-{number}" for number in range(6)]  # On the storage driver's classes, mostly through populators.
FINISHED = ["finished-0", "finished-1", "finished-2"]  # Filled before the faults begin.
BARE_CLAIMS = ["bare-0", "bare-1"]
UPLOAD, BLANK = {"upload": {}}, {"blank": {}}
CLASS = "disks"
# DataVolumes that need a name which a stranger's object has.
IN_THE_WAY = {"theirs": HTTP, "no-pod": HTTP, "no-service": UPLOAD, "no-scratch": HTTP}
_OURS = f"{names.APP_LABEL}={names.APP}"
_KINDS = (Claim, Pod, Service, Secret, ConfigMap, VolumeSnapshot, VolumeSnapshotContent, *SOURCE_KINDS)


def name_of(item):
    return item["metadata"]["name"]


class Tenant:
    def __init__(self, volumes, library, driver, random):
        """`library` is another namespace, to clone from."""
        self._volumes, self._kube, self._library, self._random = volumes, volumes.kube, library, random
        self._driver, self._ledger = driver, driver.ledger
        self._foreign, self.edits = {}, 0
        self._key, self.driver_classes, self._kept_data = None, [], set()

    async def move_in(self):
        kube = self._kube
        await self._create_class()
        for name in ("theirs", "no-scratch-scratch"):
            self._ledger.protect(uid(await kube.claim(name, bound=True)))
        await self._volumes.foreign_pod("importer-no-pod")
        await kube.create(Service, "cdi-upload-no-service", spec={"ports": [{"port": 80}]})
        await kube.create(Secret, "cdi-upload-disk-0", stringData={"password": "theirs"})
        self._key = await signing_key(self._volumes.home)
        self._ledger.protect(uid(await self._library.claim("theirs", bound=True)))
        await self._stock_the_driver()
        self._foreign = await self._versions()
        for name, source in IN_THE_WAY.items():
            await self._volumes.data_volume(name, source, labels={FATE: NEEDS_SCRATCH})

    async def _stock_the_driver(self):
        for strategy, binding in (("csi-clone", "Immediate"), ("snapshot", "WaitForFirstConsumer")):
            self.driver_classes.append(await self._driver.storage_class(strategy, volumeBindingMode=binding))
        for place in (self._kube, self._library):
            await self._driver.filled_claim(place, "golden", self.driver_classes[0])
            await self._driver.snapshot(place, "kept", of="golden")
            await place.until(VolumeSnapshot, "kept", lambda it: it["status"]["readyToUse"])
        self._kept_data = set(self._driver.snapshots)

    async def fill_some(self):
        for name in FINISHED:
            await self._volumes.data_volume(name)
        for name in FINISHED:
            await self._volumes.phase(name, "Succeeded")

    async def everything(self):
        return [item for _, item in await self._objects()] + await self._kube.list(DataVolume)

    async def start_afresh(self):
        """After a round that has failed, so that the next can pass."""
        for kind in (DataImportCron, DataVolume):
            await self._kube.client.request("DELETE", kind.kind.path(self._kube.namespace))
        for name in BARE_CLAIMS:
            await self._kube.delete(Claim, name)
        self._ledger.violations.clear()

    async def _objects(self):
        places = (self._kube, self._library)
        return [(kind, item) for place in places for kind in _KINDS for item in await place.list(kind)]

    async def _versions(self):
        return {uid(item): item["metadata"]["resourceVersion"] for _, item in await self._objects()}

    async def keep_editing(self):
        edits = (
            *[self._create_volume] * 5,
            self._delete_volume,
            *[self._toggle_driver_clone] * 4,
            self._delete_temporary,
            self._delete_temporary,
            self._delete_claim,
            self._delete_finished_claim,
            self._grow,
            self._grow_on_the_driver,
            self._toggle_bare_request,
            self._delete_companion,
            self._delete_companion,
            self._evict,
            self._let_workers_end,
            self._point_data_source,
            self._toggle_cron,
            self._change_settings,
        )
        while True:
            with suppress(RequestError):  # The name is taken, the object has gone, or the server is down.
                await self._random.choice(edits)()
                self.edits += 1
            await asyncio.sleep(0.1)

    def _disk(self):
        return self._random.choice(DISKS)

    async def _create_class(self):
        await self._kube.create(StorageClass, CLASS, provisioner="example.com/disks", allowVolumeExpansion=True)

    async def _create_volume(self):
        choose, name = self._random.choice, self._disk()
        clones = [pvc(each, "theirs") for each in (self._kube, self._library)]
        adoption = {names.ALLOW_CLAIM_ADOPTION: choose(["true", "false"])}
        await self._volumes.data_volume(
            name,
            choose([HTTP, BLANK, UPLOAD, *clones]),
            storage={**size("1Gi"), "storageClassName": CLASS},
            labels={FATE: choose(["plain", "plain", NEEDS_SCRATCH, ENDLESS, ENDLESS, FATAL])},
            annotations=adoption | clone_token(self._key, clones[1], self._kube, name),
        )

    async def _toggle_driver_clone(self):
        choose = self._random.choice
        name, source = choose(CLONES), choose([pvc, snapshot])(choose([self._kube, self._library]))
        mode = choose(["Filesystem", "Filesystem", "Filesystem", "Block"])  # Another than the source's makes it a copy.
        wish = storage(choose(["1Gi", "2Gi"]), storageClassName=choose(self.driver_classes), volumeMode=mode)
        marks = clone_token(self._key, source, self._kube, name) | choose([{}, {}, {names.USE_POPULATOR: "false"}])
        source = choose([source, source, source, HTTP, UPLOAD])
        labels = {FATE: choose(["plain", NEEDS_SCRATCH, ENDLESS])} if source in (HTTP, UPLOAD) else None
        if await self._kube.get(DataVolume, name):
            await self._kube.delete(DataVolume, name)
        else:
            await self._volumes.data_volume(name, source, annotations=marks, labels=labels, pvc=wish)

    async def _delete_temporary(self):
        place, draw = self._random.choice([self._kube, self._library]), self._random.random()
        kinds = (VolumeSnapshot, VolumeSnapshotContent, Claim, *SOURCE_KINDS)
        if found := [(kind, each) for kind in kinds for each in await place.list(kind, labels=names.OWNER_UID_LABEL)]:
            kind, doomed = found[int(draw * len(found))]
            await place.delete(kind, name_of(doomed))

    async def _delete_volume(self):
        await self._kube.delete(DataVolume, self._disk())

    async def _delete_claim(self):
        await self._kube.delete(Claim, self._random.choice([*DISKS, *CLONES, *BARE_CLAIMS, f"{self._disk()}-scratch"]))

    async def _delete_finished_claim(self):
        await self._kube.delete(Claim, self._random.choice(FINISHED[1:]))

    async def _grow(self):
        await self._kube.patch(DataVolume, self._disk(), {"spec": {"storage": size("2Gi")}})

    async def _grow_on_the_driver(self):
        await self._kube.patch(DataVolume, self._random.choice(CLONES), {"spec": {"pvc": size("2Gi")}})

    async def _toggle_bare_request(self):
        name, choose = self._random.choice(BARE_CLAIMS), self._random.choice
        asked = {names.UPLOAD_TARGET: choose(["", None]), names.IMPORT_ENDPOINT: choose([HTTP["http"]["url"], None])}
        if not await self._kube.get(Claim, name):
            await self._kube.claim(name, labels={FATE: ENDLESS})
        await self._kube.annotate(Claim, name, asked)

    async def _delete_companion(self):
        kind, draw = self._random.choice([Pod, Pod, Service, Secret]), self._random.random()
        if found := await self._kube.list(kind, labels=_OURS):
            doomed = found[int(draw * len(found))]
            await self._kube.delete(kind, name_of(doomed))
            if kind is Secret:  # Secrets are not watched, so the loss is noticed with the next change to the pod.
                pod = doomed["metadata"]["ownerReferences"][0]["name"]
                await self._kube.annotate(Pod, pod, {"example.com/nudged": str(draw)})

    async def _evict(self):
        """Only a first worker: each further one waits twice as long."""
        for pod in await self._kube.list(Pod, labels=_OURS, fields="status.phase=Running"):
            if annotations(pod).get(names.POD_REPLACEMENTS) == "0":
                status = {"phase": "Failed", "reason": "Evicted", "message": "The node was low on memory."}
                guard = {"resourceVersion": pod["metadata"]["resourceVersion"]}
                await self._kube.patch(Pod, name_of(pod), {"metadata": guard, "status": status}, "status")
                return

    async def _let_workers_end(self):
        for pod in await self._kube.list(Pod, labels=f"{FATE}={ENDLESS}"):
            with suppress(RequestError):
                await self._kube.label(Pod, name_of(pod), {FATE: None})

    async def _point_data_source(self):
        spec = {"source": {"pvc": {"name": self._disk(), "namespace": self._kube.namespace}}}
        if await self._kube.get(DataSource, "golden"):
            await self._kube.patch(DataSource, "golden", {"spec": spec})
        else:
            await self._kube.create(DataSource, "golden", spec=spec)

    async def _toggle_cron(self):
        if await self._kube.get(DataImportCron, "cron"):
            await self._kube.delete(DataImportCron, "cron")
        else:
            await self._kube.create(DataImportCron, "cron", spec=cron_spec())

    async def _change_settings(self):
        kube, draw = self._kube, self._random.randrange(5)
        if draw == 0:
            await kube.delete(CDIConfig, names.CONFIG)
        elif draw == 1:
            await kube.delete(StorageProfile, CLASS)
        elif draw == 2:
            await kube.delete(StorageClass, CLASS)
            await self._create_class()
        else:
            await kube.patch(CDIConfig, names.CONFIG, {"spec": {"preallocation": draw == 3}})

    async def calm_down(self):
        """Undo what would keep a volume waiting for good."""
        with suppress(RequestError):
            await self._create_class()
        for name in BARE_CLAIMS:
            claim = await self._kube.get(Claim, name)
            if claim and names.UPLOAD_TARGET in annotations(claim):
                await self._kube.annotate(Claim, name, {names.IMPORT_ENDPOINT: None})

    async def assert_the_blocked_say_why(self):
        for name in IN_THE_WAY:
            await self._kube.until(DataVolume, name, lambda it: "ErrResourceExists" in str(it["status"]["conditions"]))

    async def remove_the_blocked(self):
        for name in IN_THE_WAY:
            await self._kube.delete(DataVolume, name)

    async def settled(self):
        await self._let_workers_end()
        volumes, claims = await self._kube.list(DataVolume), await self._kube.list(Claim)
        filled = {name_of(claim) for claim in claims if self._ledger.disks[uid(claim)].whole}
        for volume in volumes:
            fatal = volume["metadata"].get("labels", {}).get(FATE) == FATAL
            assert volume.get("status", {}).get("phase") == ("Failed" if fatal else "Succeeded"), volume
            assert (name_of(volume) in filled) == (condition(volume, "Ready")["status"] == "True"), volume
        for claim in claims:
            asked = annotations(claim).keys() & {names.UPLOAD_TARGET, names.IMPORT_ENDPOINT}
            assert name_of(claim) not in BARE_CLAIMS or not asked or name_of(claim) in filled, claim
        for cron in await self._kube.list(DataImportCron):
            assert condition(cron, "UpToDate").get("status") == "True", cron
        assert not [each for each in (*volumes, *claims) if "finalizers" in each["metadata"]]
        wanted = {*BARE_CLAIMS, *map(name_of, volumes)}
        left = [
            (kind.kind.name, item)
            for kind, item in await self._objects()
            if uid(item) not in self._foreign and not (kind is Claim and name_of(item) in wanted)
        ]
        assert not left, f"left over: {left}"
        assert self._driver.snapshots.keys() == self._kept_data
        return True

    async def assert_nothing_foreign_was_touched(self):
        assert self._foreign.items() <= (await self._versions()).items()
