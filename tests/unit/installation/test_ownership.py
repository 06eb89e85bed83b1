from itertools import combinations
from unittest.mock import AsyncMock, Mock

from cdi_async.api.cdi import CDI, CDISpec, CDIStatus
from cdi_async.api.core import ConfigMap
from cdi_async.installation import FINALIZER
from cdi_async.installation.ownership import installed_resource, is_newer, uninstall_refusal
from cdi_async.runtime import ObjectMeta, OwnerReference


def test_versions_are_ordered_by_number_with_pre_releases_first():
    rising = ["0.9.0", "v0.10.0.dev1", "0.10.0-rc.2", "0.10.0rc10", "0.10.0+build", "1.0.0"]
    for older, newer in combinations(rising, 2):
        assert (is_newer(newer, older), is_newer(older, newer), is_newer(older, older)) == (True, False, False)
    assert (is_newer("latest", "1.0.0"), is_newer("1.0.0", "")) == (False, False)


def resource(name, year, phase="", finalizers=()):
    metadata = ObjectMeta(name=name, uid=name, creation_timestamp=str(year), finalizers=finalizers)
    return CDI(metadata=metadata, status=CDIStatus(phase=phase))


def test_the_installed_resource():
    failed, old, young = resource("failed", 2020, "Error"), resource("old", 2021), resource("young", 2022)
    accepted = resource("accepted", 2023, finalizers=(FINALIZER,))
    owner = OwnerReference(api_version="", kind="CDI", name="young", uid="young", controller=True)
    marker = ConfigMap(metadata=ObjectMeta(owner_references=(owner,)))
    assert installed_resource([accepted, young, old], marker) is young
    assert installed_resource([old, accepted], marker) is accepted
    assert installed_resource([young, old, failed], None) is old
    assert installed_resource([failed], None) is None


async def test_a_refusal_names_a_few_volumes():
    guarded = CDI(spec=CDISpec(uninstall_strategy="BlockUninstallIfWorkloadsExist"), status=CDIStatus(phase="Deployed"))
    volumes = [ConfigMap(metadata=ObjectMeta(namespace="n", name=str(index))) for index in range(7)]
    client = Mock(list=AsyncMock(side_effect=[volumes, []]))
    assert "n/0, n/1, n/2, n/3, n/4 and 2 more." in await uninstall_refusal(client, guarded)
    assert await uninstall_refusal(client, guarded) == ""
