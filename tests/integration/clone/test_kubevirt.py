"""KubeVirt creates a template's DataVolume with rights of its own, which a tenant must not be able to borrow."""

import json
from datetime import UTC, datetime

from cdi_async.api import names
from cdi_async.api.datavolume import DataVolume
from cdi_async.clone.authorization import REQUESTER, service_account
from cdi_async.pki import tokens
from tests.support.clones import pvc, storage
from tests.support.kube import annotations
from tests.support.uploads import signing_key

MACHINE = {"apiVersion": "kubevirt.io/v1", "kind": "VirtualMachine", "name": "vm", "uid": "1", "controller": True}


async def test_what_kubevirt_has_not_checked_is_not_granted_on_its_rights(clones):
    async def requester(name, *notes, owners=(MACHINE,), hands=clones.kube):
        made = await hands.create(
            DataVolume,
            name,
            spec={"source": pvc(clones.images), "pvc": storage("1Gi")},
            annotations=dict.fromkeys((names.ALLOW_CLAIM_ADOPTION, *notes), "true"),
            metadata={"ownerReferences": owners},
        )
        if token := annotations(made).get(names.CLONE_TOKEN):
            grant = tokens.verify(token, signing_key().public_key(), datetime.now(UTC))
            return json.loads(grant.params[REQUESTER])["username"]
        return None

    account = service_account(clones.kube.namespace).username
    async with clones.webhook(), clones.user() as user:
        assert await requester("checked")
        assert not await requester("populated", names.PRE_POPULATED)
        assert not await requester("restored", names.PRE_POPULATED, owners=())
        assert not await requester("static", names.CHECK_STATIC_VOLUME)
        assert await requester("static-by-hand", names.CHECK_STATIC_VOLUME, owners=())

        user.name = account
        await clones.grant(user)
        assert await requester("static-and-allowed", names.CHECK_STATIC_VOLUME) == account
        assert not await requester("not-by-kubevirt", names.CHECK_STATIC_VOLUME, hands=user)
