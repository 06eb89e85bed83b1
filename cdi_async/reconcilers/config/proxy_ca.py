"""Keeps a copy of the CA of OpenShift's proxy in the install namespace, where imports look for it."""

from cdi_async.api import names
from cdi_async.api.core import ConfigMap
from cdi_async.api.network import ClusterProxy
from cdi_async.reconcilers.config.certificates import CA_KEY, CaConfigMap
from cdi_async.runtime import Context, Key, RequestError, merge_patch, metadata_patch

COPIED_FROM = f"{names.GROUP}/copiedFrom"
SOURCE_NAMESPACE = "openshift-config"
SOURCE_KEY = "ca-bundle.crt"


def is_our_copy(config_map: CaConfigMap) -> bool:
    """Whether we or upstream CDI made it. Upstream's copies have the labels but not the annotation."""
    labelled = names.CONTROLLER_LABELS.items() <= config_map.labels.items()
    return COPIED_FROM in config_map.annotations or (labelled and bool(config_map.data.pem))


async def copy_ca(context: Context, proxy: ClusterProxy, namespace: str) -> bool:
    """Copy the CA, and return whether a usable ConfigMap exists. A failure becomes an Event, not an error."""
    name = proxy.spec.trusted_ca.name
    present = context.cache.get(CaConfigMap, Key(namespace, name))
    origin = Key(SOURCE_NAMESPACE, name)
    try:
        if present and not is_our_copy(present):
            problem = (
                f"ConfigMap {present.key} is not ours, so imports trust it as it is. "
                f"Delete it to have {origin} copied in its place."
            )
        elif (source := await context.client.get(ConfigMap, origin)) and (pem := source.data.get(SOURCE_KEY)):
            await _write(context, present, Key(namespace, name), origin, pem)
            return True
        else:
            problem = f"There is no ConfigMap {origin} with the key {SOURCE_KEY}. Create it, or unset spec.trustedCA."
    except RequestError as error:
        problem = f"Cannot copy ConfigMap {origin}: {error}"
    context.log.warning(problem)
    context.events.warning(proxy, "ProxyCANotCopied", problem)
    return present is not None


async def _write(context: Context, present: CaConfigMap | None, key: Key, origin: Key, pem: str) -> None:
    annotations = {COPIED_FROM: str(origin)}
    if not present:
        metadata = {**key._asdict(), "labels": names.CONTROLLER_LABELS, "annotations": annotations}
        await context.client.create(CaConfigMap, {"metadata": metadata, "data": {CA_KEY: pem}})
        return
    patch = merge_patch({"data": {CA_KEY: present.data.pem}}, {"data": {CA_KEY: pem}})
    await context.client.patch(present, patch | metadata_patch(present, annotations=annotations))


async def remove_copies(context: Context, *, except_for: str | None) -> None:
    for config_map in context.cache.list(CaConfigMap, skip_unreadable=True):
        # Someone's duplicate under another name carries the annotation too, and is theirs.
        if (
            config_map.name != except_for
            and config_map.annotations.get(COPIED_FROM) == f"{SOURCE_NAMESPACE}/{config_map.name}"
        ):
            await context.client.delete(config_map, if_unchanged=True)
