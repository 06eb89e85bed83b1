"""The ledger must accuse a worker that writes too late, and nobody else."""

from cdi_async.api import names
from cdi_async.api.core import Pod
from tests.integration.reconcilers.operator.test_uninstall import POD, owned_by
from tests.support.kube import idle
from tests.support.stand_in import StandIn


async def test_only_a_pod_that_is_given_time_to_stop_goes_on_writing(kube):
    stand_in, owner = StandIn(kube.namespace), owned_by(await kube.claim("disk"))
    # The finalizer stands for an API server that is slow between marking a pod and removing it.
    pods = {"idler": ({}, ["example.com/slow"]), "writer": ({"nodeName": "node"}, [])}
    for name, (node, finalizers) in pods.items():
        metadata = owner | {"finalizers": finalizers}
        await kube.create(Pod, name, labels={names.APP_LABEL: names.APP}, metadata=metadata, spec=POD | node)
        await kube.set_status(Pod, name, phase="Running")
    await kube.client.request("DELETE", Pod.kind.path(kube.namespace, "idler"))
    await kube.client.request("DELETE", Pod.kind.path(kube.namespace, "writer"))
    async with kube.running(*stand_in.controllers()) as manager:
        await kube.gone(Pod, "writer")
        await idle(manager)
    await kube.patch(Pod, "idler", {"metadata": {"finalizers": None}})
    assert [each.split()[1] for each in stand_in.ledger.violations] == [f"{kube.namespace}/writer"]
