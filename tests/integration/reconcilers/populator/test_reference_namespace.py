"""`dataSourceRef.namespace`, which the API server keeps only with the feature gate CrossNamespaceVolumeDataSource."""

import pytest

from cdi_async.api import names
from cdi_async.api.core import Pod
from cdi_async.api.crds import crds
from cdi_async.api.populators import VolumeCloneSource, VolumeImportSource, VolumeUploadSource
from cdi_async.api.storage import Claim, VolumeSnapshot
from cdi_async.sandbox import control_plane
from tests.integration.reconcilers.populator.test_cloning import GOLDEN
from tests.integration.reconcilers.populator.test_filling import naming
from tests.support.kube import idle
from tests.support.volumes import HTTP

SOURCES = {VolumeImportSource: {"source": HTTP}, VolumeUploadSource: {}, VolumeCloneSource: GOLDEN}


@pytest.fixture
def feature_gate(monkeypatch):
    daemon = control_plane.Daemon

    def with_gate(command, log, *more):
        gate = ["--feature-gates=CrossNamespaceVolumeDataSource=true"] if log.stem == "kube-apiserver" else []
        return daemon([*command, *gate], log, *more)

    monkeypatch.setattr(control_plane, "Daemon", with_gate)


@pytest.fixture
async def kube(feature_gate, own_kube):
    await own_kube.sandbox.install(crds())
    return own_kube


async def test_another_namespace_is_refused_and_no_namesake_is_used_instead(site):
    kube, images, fast = site.kube, site.images, await site.driver.storage_class("csi-clone")
    for place in (kube, images):
        await site.driver.filled_claim(place, "golden", fast)
        for kind, spec in SOURCES.items():
            await place.create(kind, "golden", spec=spec)
    theirs = await images.list(Claim)

    async def target(name, kind, namespace):
        spec = naming(kind, "golden", fast)
        spec["dataSourceRef"]["namespace"] = namespace
        await kube.claim(name, spec=spec)

    refused = {kind.kind.name.lower(): kind for kind in SOURCES}
    async with site.running() as manager:
        await target("own", VolumeCloneSource, kube.namespace)
        for name, kind in refused.items():
            await target(name, kind, images.namespace)
            await kube.event(name, "ErrClaimNotValid", "without a namespace in dataSourceRef")
        await site.filled("own")
        await site.only_these_claims_remain("golden", "golden", "own", *refused)
        await idle(manager)
    assert await images.list(Claim) == theirs
    assert not await images.list(Pod) + await images.list(VolumeSnapshot)
    for name in refused:
        assert names.PRIME_NAME not in (await kube.get(Claim, name))["metadata"]["annotations"]
