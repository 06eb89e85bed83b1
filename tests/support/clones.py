"""Two namespaces to clone between, with the controllers and the webhook under their real rights."""

import base64
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from cdi_async import installation
from cdi_async.api import names
from cdi_async.api.cdi import CDISpec
from cdi_async.api.core import Pod, Secret
from cdi_async.api.datasource import DataSource
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim
from cdi_async.clone.authorization import may_clone
from cdi_async.pki.certificates import key_pem, public_key_pem
from cdi_async.reconcilers import datasource, datavolume
from cdi_async.reconcilers.operator import rbac
from cdi_async.reconcilers.operator.webhooks import webhook_configurations
from cdi_async.reconcilers.pvc import host_clone, upload
from cdi_async.runtime import ApiError, Key, UserInfo, connect
from tests.support.cluster_wide import kubeconfig_holding
from tests.support.kube import Kube, annotations, unique
from tests.support.uploads import Uploads, signing_key
from tests.support.volumes import RESTRICTED, Kubelet, open_volumes, size, uid
from tests.support.waiting import eventually

MODES = {"accessModes": ["ReadWriteOnce"], "volumeMode": "Filesystem"}
CLONED = {"result": "complete", "message": "Clone Complete"}
_RBAC = "rbac.authorization.k8s.io"


def pvc(kube, name="golden"):
    return {"pvc": {"namespace": kube.namespace, "name": name}}


def snapshot(kube, name="kept"):
    return {"snapshot": {"namespace": kube.namespace, "name": name}}


def storage(amount=None, **fields):
    return {**MODES, **(size(amount) if amount else {}), **fields}


class Clones:
    """Clones are made in `kube`. `images` is another namespace."""

    def __init__(self, volumes, images, directory):
        self.volumes, self.kube, self.images, self.directory = volumes, volumes.kube, images, directory
        self.uploads = Uploads(self.kube, directory)
        self.port = None

    def running(self, *more, **options):
        return self.volumes.running(datavolume, host_clone, upload, datasource, *more, **options)

    async def install_signing_key(self):
        files = {"id_rsa": key_pem(signing_key()), "id_rsa.pub": public_key_pem(signing_key())}
        data = {name: base64.b64encode(pem).decode() for name, pem in files.items()}
        await self.volumes.home.create(Secret, names.SIGNING_KEY, data=data)

    @asynccontextmanager
    async def webhook(self):
        """The registration is the operator's, turned to loopback. It outlasts the server, as in an outage."""
        kube, home = self.kube, self.volumes.home
        await self.install_signing_key()
        kubeconfig = await kubeconfig_holding(home, rbac.API_SERVER, self.directory / "apiserver")
        made = webhook_configurations(CDISpec(), "cdi", base64.b64encode(self.uploads.public.pem.encode()).decode())
        (hook,) = next(each for each in made if each["metadata"]["name"] == "cdi-api-datavolume-mutate")["webhooks"]
        async with self.uploads.api(kubeconfig=kubeconfig) as self.port:
            hook["clientConfig"]["url"] = f"https://localhost:{self.port}{hook['clientConfig'].pop('service')['path']}"
            hook["namespaceSelector"] = {"matchLabels": {"kubernetes.io/metadata.name": kube.namespace}}
            await self.volumes.cluster_wide.create(installation.MUTATING_WEBHOOK, kube.namespace, webhooks=[hook])

            async def in_effect():
                probe = await self.volumes.data_volume(unique("probe"), pvc(self.images))
                await kube.delete(DataVolume, probe["metadata"]["name"])
                return names.CLONE_TOKEN in annotations(probe)

            await eventually(in_effect)
            yield

    @asynccontextmanager
    async def user(self, *rules):
        """The hands of a user who may do anything in `kube`, or what `rules` say, and nothing in `images`."""
        name, sandbox = unique("user"), self.kube.sandbox
        await self._bind(self.kube, name, name, rules or [rbac.rule("*", "*", "*")])
        kubeconfig = sandbox.write_kubeconfig(self.directory / name, user={"token": sandbox.token, "as": name})
        async with connect(kubeconfig) as client:
            user = Kube(sandbox, client, self.kube.namespace)
            user.name = name

            async def in_effect():
                with suppress(ApiError):
                    return await user.list(DataVolume) is not None

            await eventually(in_effect)
            yield user

    async def grant(self, user, *rules, name="golden"):
        await self._bind(
            self.images, user.name, user.name, rules or [rbac.rule(names.GROUP, "datavolumes/source", "create")]
        )
        await eventually(lambda: self._may(user, name))

    async def revoke(self, user):
        async def refused():
            return not await self._may(user, "golden")

        await self.images.delete(installation.ROLE, user.name)
        await self.images.delete(installation.ROLE_BINDING, user.name)
        await eventually(refused)

    def _may(self, user, name):
        return may_clone(self.kube.client, UserInfo(username=user.name), Key(self.images.namespace, name), "")

    async def _bind(self, kube, name, user, rules):
        await kube.create(installation.ROLE, name, rules=list(rules))
        subject = {"apiGroup": _RBAC, "kind": "User", "name": user}
        role = {"apiGroup": _RBAC, "kind": "Role", "name": name}
        await kube.create(installation.ROLE_BINDING, name, roleRef=role, subjects=[subject])

    async def start_server(self, name, address="192.0.2.1"):
        """Bind a clone's claim and let its target pod run. Returns the name of the source pod that is to follow."""
        claim = await self.kube.bind(name)
        server = annotations(await self.kube.until(Claim, name, lambda it: annotations(it)[names.UPLOAD_POD_NAME]))
        await self.kube.until(Pod, server[names.UPLOAD_POD_NAME])
        await self.kube.set_status(Pod, server[names.UPLOAD_POD_NAME], podIP=address)
        await self.volumes.kubelet.run(server[names.UPLOAD_POD_NAME])
        return f"{uid(claim)}-source-pod"

    async def copy(self, name, source_kube):
        """Play both kubelets through a whole copy. Returns the source pod."""
        sender = await Kubelet(source_kube).run(await self.start_server(name))
        server = annotations(await self.kube.get(Claim, name))[names.UPLOAD_POD_NAME]
        await self.volumes.kubelet.finish(server, CLONED)
        await self.volumes.noted(name, {names.CLONE_OF: "true"})
        return sender

    async def nothing_is_left(self, *more_kinds):
        async def look():
            for kube in (self.kube, self.images):
                for kind in (Pod, Secret, *more_kinds):
                    assert not await kube.list(kind, labels=names.OWNER_UID_LABEL), kind
                for kind in (Claim, DataVolume):
                    for item in await kube.list(kind):
                        assert not item["metadata"].get("finalizers")
                        assert names.TEMPORARY_FOR not in annotations(item)
            return True

        await eventually(look)


@asynccontextmanager
async def open_clones(home, directory):
    async with open_volumes(home, directory) as volumes, AsyncExitStack() as stack:
        images = await home.elsewhere(RESTRICTED)
        for kube in (volumes.kube, images):
            stack.push_async_callback(_empty, kube)
        yield Clones(volumes, images, directory)


async def _empty(kube):
    """Or every later test's controllers would work on them."""
    for kind in (DataVolume, DataSource, Claim, Pod):
        for item in await kube.list(kind):
            if item["metadata"].get("finalizers"):
                await kube.patch(kind, item["metadata"]["name"], {"metadata": {"finalizers": None}})
            await kube.delete(kind, item["metadata"]["name"])
