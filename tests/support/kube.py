"""A test's hands on the real API server: plain dictionaries, in a namespace of its own."""

import json
import secrets
from contextlib import suppress

from cdi_async.api.core import Event
from cdi_async.api.storage import Claim
from cdi_async.installation import CLUSTER_ROLE, CLUSTER_ROLE_BINDING, CRD
from cdi_async.runtime import Key, Kind, Manager, NotFoundError
from cdi_async.runtime.objects import kind_of
from tests.support.waiting import PATIENCE, eventually

NAMESPACE = Kind("v1", "Namespace", "namespaces", namespaced=False)
LEASE = Kind("coordination.k8s.io/v1", "Lease", "leases")
_RBAC = "rbac.authorization.k8s.io"
MERGE = "application/merge-patch+json"


def unique(prefix):
    return f"{prefix}-{secrets.token_hex(4)}"


def open_crd(kind, *, status=False):
    """A stand-in CRD that accepts any fields."""
    kind = kind_of(kind)
    version = {
        "name": kind.api_version.partition("/")[2],
        "served": True,
        "storage": True,
        "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}},
        "subresources": {"status": {}} if status else {},
    }
    return {
        "apiVersion": CRD.api_version,
        "kind": CRD.name,
        "metadata": {"name": str(kind), "annotations": {"api-approved.kubernetes.io": "unapproved, a stand-in"}},
        "spec": {
            "group": kind.group,
            "scope": "Namespaced" if kind.namespaced else "Cluster",
            "names": {"kind": kind.name, "plural": kind.plural},
            "versions": [version],
        },
    }


def condition(item, name):
    return next((each for each in item.get("status", {}).get("conditions", []) if each["type"] == name), {})


def annotations(item):
    return item["metadata"].get("annotations", {})


class Kube:
    def __init__(self, sandbox, client, namespace):
        self.sandbox, self.client, self.namespace = sandbox, client, namespace

    async def elsewhere(self, labels=None):
        """The same hands in a new namespace."""
        other = Kube(self.sandbox, self.client, unique("test"))
        await other.create(NAMESPACE, other.namespace, labels=labels)
        return other

    async def _send(self, method, path, body, **options):
        return json.loads(await self.client.request(method, path, body, **options))

    async def create(self, kind, name, /, *, labels=None, annotations=None, metadata=None, **fields):
        kind = kind_of(kind)
        meta = {"name": name, "labels": labels, "annotations": annotations, **(metadata or {})}
        body = {"apiVersion": kind.api_version, "kind": kind.name, "metadata": meta, **fields}
        return await self._send("POST", kind.path(self.namespace), body)

    async def claim(self, name, *, size="1Gi", spec=None, bound=False, **options):
        spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": size}}, **(spec or {})}
        created = await self.create(Claim, name, spec=spec, **options)
        return await self.bind(name) if bound else created

    async def bind(self, name):
        """Play the part of the volume controller."""
        spec = (await self.until(Claim, name))["spec"]
        return await self.set_status(Claim, name, phase="Bound", capacity=spec["resources"]["requests"])

    async def get(self, kind, name):
        return await self.client.get_json(kind, Key(self.namespace, name))

    async def list(self, kind, **selectors):
        return await self.client.list_json(kind, self.namespace, **selectors)

    async def patch(self, kind, name, patch, subresource=""):
        return await self._send(
            "PATCH", kind_of(kind).path(self.namespace, name, subresource), patch, content_type=MERGE
        )

    async def annotate(self, kind, name, values):
        return await self.patch(kind, name, {"metadata": {"annotations": values}})

    async def label(self, kind, name, values):
        return await self.patch(kind, name, {"metadata": {"labels": values}})

    async def set_status(self, kind, name, /, **status):
        return await self.patch(kind, name, {"status": status}, "status")

    async def delete(self, kind, name):
        with suppress(NotFoundError):
            await self._send("DELETE", kind_of(kind).path(self.namespace, name), {"gracePeriodSeconds": 0})

    async def until(self, kind, name, check=lambda _: True, *, timeout=PATIENCE):
        """The object, once it exists and `check` holds for it."""

        async def look():
            item = await self.get(kind, name)
            assert item, f"{kind_of(kind).name} {name} does not exist"
            try:
                holds = check(item)
            except (KeyError, IndexError):
                holds = False
            shown = {**item, "metadata": {**item["metadata"], "managedFields": None}}
            assert holds, json.dumps(shown, indent=1)
            return item

        return await eventually(look, timeout=timeout)

    async def gone(self, kind, name):
        async def look():
            return await self.get(kind, name) is None

        await eventually(look)

    async def event(self, name, reason, text=""):
        """The Event about the object `name` with this reason and text, once there is one."""

        async def look():
            seen = await self.list(Event, fields=f"involvedObject.name={name}")
            found = [event for event in seen if event["reason"] == reason and text in event.get("message", "")]
            assert found, [(event["reason"], event.get("message")) for event in seen]
            return found[0]

        return await eventually(look)

    async def kubeconfig_with(self, rules, path):
        """A kubeconfig for a new user who has only these cluster-wide rights."""
        user = unique("user")
        await self.create(CLUSTER_ROLE, user, rules=rules)
        await self.create(
            CLUSTER_ROLE_BINDING,
            user,
            roleRef={"apiGroup": _RBAC, "kind": "ClusterRole", "name": user},
            subjects=[{"apiGroup": _RBAC, "kind": "User", "name": user}],
        )
        return self.sandbox.write_kubeconfig(path, user={"token": self.sandbox.token, "as": user})

    def running(self, *controllers, **options):
        """A manager in this process, with its caches filled."""
        return Manager(controllers, **{"kubeconfig": self.sandbox.kubeconfig, "drain": 2, **options}).running()


def total(manager, name, **labels):
    """The sum of a manager's samples of one metric that have these labels."""
    samples = (sample for family in manager.registry.collect() for sample in family.samples)
    return sum(each.value for each in samples if each.name == name and labels.items() <= each.labels.items())


def writes(manager):
    return sum(total(manager, "rest_client_requests_total", method=verb) for verb in ("POST", "PUT", "PATCH", "DELETE"))


async def idle(manager):
    """Wait until the manager has reconciled something, and has nothing ready or running."""

    def quiet():
        busy = total(manager, "workqueue_depth") + total(manager, "controller_runtime_active_workers")
        return not busy and total(manager, "controller_runtime_reconcile_total")

    await eventually(quiet)
