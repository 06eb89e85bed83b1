"""For tests of what has no namespace: objects that are removed afterwards, and a component's real rights."""

import json
from contextlib import AsyncExitStack

from cdi_async import installation
from cdi_async.runtime import connect
from tests.support.kube import CRD, kind_of, open_crd
from tests.support.waiting import eventually

_RBAC = "rbac.authorization.k8s.io"


class Scratch(AsyncExitStack):
    def __init__(self, kube):
        super().__init__()
        self._kube = kube

    def remove_later(self, kind, name):
        self.push_async_callback(self._kube.gone, kind, name)
        self.push_async_callback(self._kube.delete, kind, name)

    async def create(self, kind, name, /, **fields):
        created = await self._kube.create(kind, name, **fields)
        self.remove_later(kind, name)
        return created

    async def install(self, *kinds):
        """Stand-ins for optional APIs."""
        await self._kube.sandbox.install([open_crd(kind) for kind in kinds])
        for kind in kinds:
            self.remove_later(CRD, str(kind_of(kind)))


async def kubeconfig_holding(kube, rights, path):
    """For a user with the `Rights` that the operator gives a component installed in `kube`'s namespace."""
    kubeconfig = await kube.kubeconfig_with(rights.cluster, path)
    user = json.loads(kubeconfig.read_text())["users"][0]["user"]["as"]
    await kube.create(installation.ROLE, user, rules=rights.namespaced)
    await kube.create(
        installation.ROLE_BINDING,
        user,
        roleRef={"apiGroup": _RBAC, "kind": "Role", "name": user},
        subjects=[{"apiGroup": _RBAC, "kind": "User", "name": user}],
    )
    async with connect(kubeconfig) as client:

        async def in_effect():
            review = {"spec": {"namespace": kube.namespace}}
            answer = await client.request("POST", "/apis/authorization.k8s.io/v1/selfsubjectrulesreviews", review)
            held = json.loads(answer)["status"]["resourceRules"]
            return all(rule in held for rule in (*rights.cluster, *rights.namespaced))

        await eventually(in_effect)
    return kubeconfig
