from unittest.mock import AsyncMock

import pytest

from cdi_async.api import names
from cdi_async.api.core import Pod
from cdi_async.api.storage import Claim
from cdi_async.runtime import ConflictError, ObjectMeta
from cdi_async.transfer.scheduling_gate import lift

FIRST_STAGE = {names.IMPORT_SOURCE: "vddk", names.REQUEST_HASH: "1", names.CURRENT_CHECKPOINT: "a"}
SINCE = {
    "the stage was copied": {f"{names.CHECKPOINT_COPIED}a": "uid"},
    "a later stage began": {names.CURRENT_CHECKPOINT: "b", names.PREVIOUS_CHECKPOINT: "a"},
    "the import ended": {names.CHECKPOINTS_DONE: "true", names.POD_PHASE: "Succeeded"},
    "the source was corrected": {names.REQUEST_HASH: "2"},
}


@pytest.mark.parametrize("change", SINCE.values(), ids=SINCE)
async def test_a_leader_that_froze_cannot_let_its_worker_start(change):
    then = ObjectMeta(name="disk", uid="1", annotations=FIRST_STAGE)
    now = ObjectMeta(name="disk", uid="1", annotations=FIRST_STAGE | change)
    client = AsyncMock(**{"get.side_effect": [Claim(metadata=now), Claim(metadata=then)]})
    with pytest.raises(ConflictError):
        await lift(client, Pod(metadata=then), Claim(metadata=then))
    client.patch.assert_not_awaited()
    await lift(client, Pod(metadata=then), Claim(metadata=then))
    client.patch.assert_awaited_once()
