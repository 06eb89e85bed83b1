"""Installs and upgrades the CRDs, with or without a CDI resource. Nothing owns them, and nothing here deletes one."""

import copy
from contextlib import suppress

from cdi_async import installation
from cdi_async.api.crds import crds
from cdi_async.errors import UserError
from cdi_async.installation import CRD, CRD_VERSION
from cdi_async.installation.discovery import installed_elsewhere
from cdi_async.installation.orphan import orphan
from cdi_async.installation.ownership import as_label, is_newer
from cdi_async.reconcilers.operator.applier import Applier
from cdi_async.reconcilers.operator.lifecycle import Callbacks
from cdi_async.reconcilers.operator.manifests import LABELS, key_of
from cdi_async.reconcilers.operator.settings import Settings
from cdi_async.runtime import (
    Context,
    Controller,
    Json,
    Key,
    Kind,
    NotFoundError,
    Requeue,
    Source,
    Watch,
    always,
    metadata_only,
)

_ALL = Key("", "all")


def controller(settings: Settings, callbacks: Callbacks) -> Controller:
    async def reconcile(context: Context, key: Key) -> Requeue | None:
        # They are applied together, because their order matters to KubeVirt.
        return await _apply_all(context, settings, callbacks) if key == _ALL else None

    source = Source(metadata_only(CRD), labels=CRD_VERSION)
    changed = Watch(source, always(_ALL), on=lambda crd: (crd.metadata.generation, crd.metadata.owner_references))
    return Controller(source, reconcile, name="crds", watches=(changed,), initial=(_ALL,), workers=1, timeout=600)


async def _apply_all(context: Context, settings: Settings, callbacks: Callbacks) -> Requeue | None:
    client = context.client
    if refusal := await installed_elsewhere(client, settings.namespace):
        context.log.error(refusal)
        return Requeue(10)
    await orphan(client, settings.namespace, installation.CREATE_VERSION_LABEL)

    applier, again = Applier(context, settings, None, callbacks, {}), None
    for desired in crds():
        desired["metadata"]["labels"] = LABELS | {CRD_VERSION: as_label(settings.version)}
        before = await applier.read(CRD, key_of(desired))
        if before and is_newer(before["metadata"].get("labels", {}).get(CRD_VERSION, ""), settings.version):
            continue
        live = await applier.ensure(desired, _replaced)
        if live["metadata"].get("deletionTimestamp"):
            raise UserError(f"CRD {key_of(live)} is being deleted. It is made again once it is gone.")
        if _retired_versions(desired, live):
            # The API server takes a moment to start storing objects in another version.
            if before and _storage_version(before) == _storage_version(desired):
                await _migrate(context, live)
            again = Requeue(2)
    return again


def _replaced(desired: Json, live: Json) -> Json:
    """The live CRD with our spec. An old version stays until the objects stored in it are migrated."""
    spec = copy.deepcopy(desired["spec"]) | {"conversion": {"strategy": "None"}}
    spec["versions"] += [version | {"storage": False} for version in _retired_versions(desired, live)]
    metadata = live["metadata"] | {
        "name": desired["metadata"]["name"],
        "labels": live["metadata"].get("labels", {}) | desired["metadata"]["labels"],
    }
    metadata.get("annotations", {}).pop(installation.LAST_APPLIED, None)
    return desired | live | {"metadata": metadata, "spec": spec}


def _retired_versions(desired: Json, live: Json) -> list[Json]:
    stored = set(live.get("status", {}).get("storedVersions", ())) - {v["name"] for v in desired["spec"]["versions"]}
    return [version for version in live.get("spec", {}).get("versions", ()) if version["name"] in stored]


def _storage_version(crd: Json) -> str:
    return str(next(version["name"] for version in crd["spec"]["versions"] if version["storage"]))


async def _migrate(context: Context, crd: Json) -> None:
    """Rewrite every object in the storage version, and record that no other version is stored."""
    spec, version = crd["spec"], _storage_version(crd)
    kind = Kind(
        f"{spec['group']}/{version}", spec["names"]["kind"], spec["names"]["plural"], spec["scope"] != "Cluster"
    )
    merge_patch = "application/merge-patch+json"
    for stored in await context.client.list(metadata_only(kind)):
        with suppress(NotFoundError):  # Even an empty patch stores the object anew.
            await context.client.request("PATCH", kind.path(*stored.key), {}, content_type=merge_patch)
    done = {
        "metadata": {"resourceVersion": crd["metadata"]["resourceVersion"]},
        "status": {"storedVersions": [version]},
    }
    await context.client.request("PATCH", CRD.path("", key_of(crd).name, "status"), done, content_type=merge_patch)
