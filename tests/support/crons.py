"""DataImportCrons as values for pure decisions, and on a real API server with the kubelet's part played."""

from cdi_async import installation
from cdi_async.api import names
from cdi_async.api.core import Pod
from cdi_async.api.dataimportcron import DataImportCron
from cdi_async.api.datasource import DataSource
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim, VolumeSnapshot
from cdi_async.reconcilers import dataimportcron, datasource, datavolume
from cdi_async.reconcilers.dataimportcron.imports import Import, names_of
from cdi_async.reconcilers.operator.rbac import rule
from cdi_async.runtime import Key
from tests.support.kube import annotations, condition
from tests.support.structs import make
from tests.support.volumes import size, uid
from tests.support.waiting import eventually

REGISTRY = {"registry": {"url": "docker://registry.example.com:5000/disks/fedora:latest"}}
OURS = {names.CRON_LABEL: "cron"}


def digest(version):
    return f"sha256:{str(version) * 64}"


def digit_of(version):
    return version[0] if isinstance(version, tuple) else version


def named(version):
    """`version` is a digit, or that and a number for a successor on other storage."""
    successor = version[1] if isinstance(version, tuple) else 0
    return names_of(cron_value(), f"os-{str(digit_of(version)) * 12}")[successor]


def cron_spec(source=REGISTRY, storage=None, **spec):
    storage = {"accessModes": ["ReadWriteOnce"], "volumeMode": "Block", **size("1Gi")} if storage is None else storage
    template = {"spec": {"source": source, "storage": storage}}
    return {"schedule": "@every 24h", "managedDataSource": "os", "template": template, **spec}


def cron_value(*, wanted=None, current=None, imported=None, annotations=None, **spec):
    status = {}
    if current:
        status["currentImports"] = [{"DataVolumeName": named(current), "Digest": digest(digit_of(current))}]
    if imported:
        status["lastImportedPVC"] = {"namespace": "ns", "name": named(imported)}
    annotations = {**({names.DESIRED_DIGEST: digest(wanted)} if wanted else {}), **(annotations or {})}
    metadata = {"namespace": "ns", "uid": "0123456789"}
    return make(
        DataImportCron, "cron", annotations=annotations, metadata=metadata, spec=cron_spec(**spec), status=status
    )


def import_value(
    version, phase=None, *, reason=None, bound=True, snapshot=None, labels=OURS, annotations=None, on="old", **metadata
):
    """`phase` is the DataVolume's, or "bare" for only a claim. `snapshot` is a status. Later versions are newer."""
    common = {
        "labels": labels,
        "annotations": {names.LAST_USE: f"2026-01-0{digit_of(version)}T00:00:00Z", **(annotations or {})},
        "metadata": {"namespace": "ns", **metadata},
    }
    name, running = named(version), [{"type": "Running", "status": "False", "reason": reason, "message": "no luck"}]
    status = {"phase": phase or "", "conditions": running if reason else []}
    claim = {"spec": {"storageClassName": on, **size("2Gi")}, "status": {"phase": "Bound" if bound else "Pending"}}
    return Import(
        Key("ns", name),
        make(DataVolume, name, status=status, **common) if phase not in (None, "bare") else None,
        make(Claim, name, **claim, **common) if phase else None,
        None
        if snapshot is None
        else make(VolumeSnapshot, name, spec={"volumeSnapshotClassName": "snaps"}, status=snapshot, **common),
    )


async def let_clone(source, target, account="default"):
    """Give an account of the namespace `target` the right to clone from `source`."""
    rbac = "rbac.authorization.k8s.io"
    await source.create(installation.ROLE, "clone", rules=[rule(names.GROUP, "datavolumes/source", "create")])
    await source.create(
        installation.ROLE_BINDING,
        "clone",
        roleRef={"apiGroup": rbac, "kind": "Role", "name": "clone"},
        subjects=[{"kind": "ServiceAccount", "name": account, "namespace": target.namespace}],
    )


class Crons:
    """One cron, `cron`, that manages the DataSource `os`."""

    def __init__(self, volumes):
        self.volumes, self.kube = volumes, volumes.kube

    def running(self, *more, **options):
        return self.volumes.running(dataimportcron, datavolume, datasource, *more, **options)

    async def create(self, name="cron", *, labels=None, annotations=None, **spec):
        return await self.kube.create(
            DataImportCron, name, labels=labels, annotations=annotations, spec=cron_spec(**spec)
        )

    async def poller(self):
        """The pod of the poll that is under way."""

        async def find():
            pods = await self.kube.list(Pod, labels=f"{names.ROLE_LABEL}={names.POLLER_ROLE}")
            return next((pod for pod in pods if pod["status"]["phase"] == "Pending"), None)

        return await eventually(find)

    async def answer(self, outcome):
        await self.kube.annotate(DataImportCron, "cron", {names.NEXT_POLL: None})
        pod = await self.poller()
        await self.volumes.kubelet.finish(pod["metadata"]["name"], outcome)

        async def removed():
            return uid(pod) not in map(uid, await self.kube.list(Pod))

        await eventually(removed)

    async def poll(self, version, **pins):
        await self.answer({"result": "complete", "version": {"digest": digest(version), **pins}})

    async def want(self, version):
        await self.kube.annotate(DataImportCron, "cron", {names.DESIRED_DIGEST: digest(version)})

    async def work(self, name, phase, reason="", message="", *, fatal=False):
        """Play the part of the import controller."""
        await self.kube.bind(name)
        running = {f"{names.RUNNING_CONDITION}.reason": reason, f"{names.RUNNING_CONDITION}.message": message}
        failed = {names.FATAL_ERROR: "true"} if fatal else {}
        await self.kube.annotate(Claim, name, {names.POD_PHASE: phase, **running, **failed})

    async def imported(self, *versions):
        for version in versions:
            await self.want(version)
            await self.work(named(version), "Succeeded")
            await self.offers(version)

    async def offers(self, version, member="pvc"):
        source = {member: {"namespace": self.kube.namespace, "name": named(version)}}
        return await self.kube.until(
            DataSource, "os", lambda it: it["spec"]["source"] == it["status"]["source"] == source
        )

    async def says(self, type_, reason, text="", name="cron"):
        def holds(cron):
            return condition(cron, type_)["reason"] == reason and text in condition(cron, type_)["message"]

        return await self.kube.until(DataImportCron, name, holds)

    async def annotations(self):
        return annotations(await self.kube.get(DataImportCron, "cron"))

    async def names(self, kind):
        return {each["metadata"]["name"] for each in await self.kube.list(kind)}

    async def left(self, *versions, kinds=(DataVolume, Claim)):
        async def look():
            for kind in kinds:
                assert await self.names(kind) == set(map(named, versions))
            return True

        await eventually(look)
