from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from cdi_async.api import names
from cdi_async.api.core import Pod
from cdi_async.api.storage import Claim
from cdi_async.clone.source_pod import is_source_pod
from cdi_async.runtime import ObjectMeta
from cdi_async.transfer.blockers import BlockedError
from cdi_async.transfer.one_shot import run_once

OWNER = Claim(metadata=ObjectMeta(namespace="tenant", name="disk", uid="1"))
FOR_A_CLONE = {"labels": {names.OWNER_UID_LABEL: "2"}, "annotations": {names.TEMPORARY_FOR: "DataVolume/tenant/other"}}


async def deletions(metadata, is_ours):
    pod = Pod(metadata=ObjectMeta(namespace="tenant", name="pod", **metadata))
    context = SimpleNamespace(client=AsyncMock(), cache=SimpleNamespace(get=lambda *_: pod))
    await run_once(context, OWNER, pod.key, AsyncMock(), is_ours=is_ours, is_current=lambda _: False)
    return context.client.delete.await_count


async def test_a_source_pod_that_cdi_left_is_replaced():
    assert await deletions({"labels": {names.APP_LABEL: names.APP}}, is_source_pod) == 1


@pytest.mark.parametrize(("metadata", "is_ours"), [({}, is_source_pod), ({}, None), (FOR_A_CLONE, None)])
async def test_somebody_elses_pod_blocks_the_work(metadata, is_ours):
    with pytest.raises(BlockedError, match="belongs to something else"):
        await deletions(metadata, is_ours)
