"""The controllers crash after each write of a driver's clone without a populator, or it is deleted there."""

import pytest

from cdi_async.api import names
from tests.faults.driver_trials import GIB, DriverTrial


class CsiCloneThatGrows(DriverTrial):
    strategy, size = "csi-clone", 2 * GIB


class LateSnapshotCloneFromAbroadThatGrows(DriverTrial):
    cross_namespace, binding, size = True, "WaitForFirstConsumer", 2 * GIB


class BlockRestoreThatGrows(DriverTrial):
    of_snapshot, mode, size = True, "Block", 2 * GIB


class DeletionOfWaitingClone(DriverTrial):
    """Only the writes that clear it away count."""

    cross_namespace, binding, armed = True, "WaitForFirstConsumer", False

    async def begin(self):
        await super().begin()
        await self.here.phase("disk", "WaitForFirstConsumer")
        self.armed = True
        await self.delete()


@pytest.mark.timeout(600)
@pytest.mark.parametrize("kind", [CsiCloneThatGrows, LateSnapshotCloneFromAbroadThatGrows, BlockRestoreThatGrows])
async def test_it_converges_after_a_crash_at_any_write(crash, kind):
    await crash(kind)


@pytest.mark.timeout(600)
async def test_nothing_is_left_of_one_that_is_deleted_after_any_write(crash):
    await crash(LateSnapshotCloneFromAbroadThatGrows, collect=True, meanwhile=DriverTrial.delete)


async def test_a_deletion_is_completed_after_a_crash_at_any_write(crash, volumes):
    await volumes.configure(featureGates=[names.HONOR_WAIT_FOR_FIRST_CONSUMER])
    await crash(DeletionOfWaitingClone, collect=True)
