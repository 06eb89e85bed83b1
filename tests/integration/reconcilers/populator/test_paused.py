"""What `explain` and `status` say of a multi-stage import."""

import pytest

from cdi_async.admin import status
from cdi_async.admin.explain import blocker, draw
from cdi_async.api import names
from cdi_async.api.core import Secret
from tests.integration.admin.test_explain import chain, printed
from tests.support.clones import storage
from tests.support.waiting import eventually

SOURCE = {"imageio": {"url": "https://engine/api", "diskId": "d", "secretRef": "login", "insecureSkipVerify": True}}


@pytest.mark.parametrize("populated", ["true", "false"])
async def test_between_stages_it_waits_for_its_client_and_is_not_blocked(site, populated):
    kube, spec = site.kube, storage("1Gi", storageClassName=await site.driver.storage_class("copy"))
    await kube.create(Secret, "login")
    async with site.running():
        first, mode = [{"previous": "", "current": "one"}], {names.USE_POPULATOR: populated}
        await site.volumes.data_volume("disk", SOURCE, pvc=spec, checkpoints=first, annotations=mode)
        await site.volumes.phase("disk", "Paused")

    async def paused_rows():
        return [row for row in await status.transfers(kube.client, kube.namespace) if row.phase == "Paused"]

    link, (row,) = await chain(kube, "dv/disk"), await eventually(paused_rows)
    assert (blocker(link), row.blocked) == (None, False)
    assert row.reason.startswith("Paused after checkpoint one.")
    assert "finalCheckpoint" in row.reason
    assert row.reason in printed(draw(link))
    assert "Pod" not in printed(draw(link))
