import pytest

from cdi_async.api.dataimportcron import DataImportCron
from tests.support.volumes import open_volumes


@pytest.fixture
async def volumes(kube, tmp_path):
    async with open_volumes(kube, tmp_path) as volumes:
        yield volumes
        await kube.client.request("DELETE", DataImportCron.kind.path(volumes.kube.namespace))
