"""The roles that the manual gives for a catalogue."""

import re
from pathlib import Path

import pytest
import yaml

from cdi_async import installation
from cdi_async.api.datasource import DataSource
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim
from cdi_async.runtime import ApiError, ForbiddenError
from tests.support.clones import pvc, storage
from tests.support.waiting import eventually

PAGE = Path(__file__).parents[3] / "docs/tenants.md"


async def test_they_let_a_tenant_list_and_clone_it_and_no_more(clones):
    images, manifests = clones.images, re.search(r"```yaml\n(.*?)```", PAGE.read_text(), re.DOTALL)[1]
    await images.claim("golden", spec={"volumeMode": "Block"}, bound=True)
    await images.create(DataSource, "fedora", spec={"source": pvc(images)})
    spec = {"sourceRef": {"kind": "DataSource", "namespace": images.namespace, "name": "fedora"}, "pvc": storage("2Gi")}
    async with clones.webhook(), clones.running(), clones.user() as tenant:
        with pytest.raises(ApiError, match="insufficient permissions"):
            await tenant.create(DataVolume, "disk", spec=spec)
        for kind, each in zip(
            (installation.ROLE, installation.ROLE_BINDING), yaml.safe_load_all(manifests), strict=True
        ):
            await images.create(kind, each.pop("metadata")["name"], **each)

        async def listed():
            try:
                return await tenant.client.list(DataSource, images.namespace)
            except ForbiddenError:  # The new rights take a moment.
                return None

        assert [each.name for each in await eventually(listed)] == ["fedora"]
        await tenant.create(DataVolume, "disk", spec=spec)
        await clones.copy("disk", images)
        await clones.volumes.phase("disk", "Succeeded")
        with pytest.raises(ForbiddenError):
            await tenant.client.list(Claim, images.namespace)
