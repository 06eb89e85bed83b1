import pytest

from tests.support.clones import open_clones


@pytest.fixture
async def clones(kube, tmp_path):
    async with open_clones(kube, tmp_path) as clones:
        yield clones
