"""What the chart's hook makes of the CDI resource. No operator runs."""

import pytest

from cdi_async import installation as kinds
from cdi_async.admin.deploy import deploy
from cdi_async.api.cdi import CDI
from cdi_async.errors import UserError
from cdi_async.runtime import connect


@pytest.fixture
async def helm_hook(installation, kube):
    async def run(spec, name="cdi", ends="has not taken up"):
        async with connect(installation.kubeconfig_of("cdi-operator")) as client:
            with pytest.raises(UserError, match=ends):
                await deploy(client, kube.namespace, name, spec, rollout="", timeout=0, version="1.0.0")
        return (await kube.get(CDI, name) or {}).get("spec")

    await kube.label(kinds.CRD, "datavolumes.cdi.kubevirt.io", {kinds.CRD_VERSION: "1.0.0"})
    yield run
    await kube.label(kinds.CRD, "datavolumes.cdi.kubevirt.io", {kinds.CRD_VERSION: None})


async def test_values_can_be_emptied(helm_hook):
    modern = {"config": {"tlsSecurityProfile": {"type": "Modern", "modern": {}}}}
    await helm_hook({"infra": {"nodeSelector": {"role": "infra"}}, **modern})
    emptied = await helm_hook({"infra": {"nodeSelector": {}}, "workload": None, **modern})
    assert emptied == {"infra": {"nodeSelector": {}}, **modern}
    assert await helm_hook({}) == {}


async def test_a_dropped_value_goes_whoever_set_it_first_and_other_edits_stay(helm_hook, kube):
    taken_over = {"uninstallStrategy": "RemoveWorkloads", "config": {"logVerbosity": 2}}
    await kube.create(CDI, "cdi", spec=taken_over)
    await helm_hook(taken_over)
    await kube.patch(CDI, "cdi", {"spec": {"config": {"preallocation": True}}})
    assert await helm_hook({}) == {"config": {"preallocation": True}}


async def test_a_misspelt_value_is_refused(helm_hook):
    assert await helm_hook({"workloads": {}}, ends="workloads") is None
    await helm_hook({"priorityClass": "high"})
    assert await helm_hook({"workloads": {}}, ends="workloads") == {"priorityClass": "high"}


async def test_another_name_makes_no_second_resource(helm_hook):
    await helm_hook({})
    assert await helm_hook({}, name="renamed", ends="Set cdi.name to cdi") is None
