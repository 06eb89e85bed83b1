"""Keeps the CDIConfig: its spec true to the CDI resource, and its status to that spec and the cluster."""

from collections.abc import Iterable
from datetime import datetime
from functools import partial

from cdi_async.api.cdi import CDI
from cdi_async.api.cdiconfig import CDIConfig, CDIConfigStatus
from cdi_async.api.network import ClusterProxy, HTTPRoute, Ingress, Route
from cdi_async.api.storage import StorageClass
from cdi_async.reconcilers.config import proxy_ca
from cdi_async.reconcilers.config.certificates import CaConfigMap, TlsSecret
from cdi_async.reconcilers.config.decide import Observed, changes, new_config, status_for
from cdi_async.reconcilers.config.exposure import Exposure, find_exposure, host_of
from cdi_async.runtime import Cache, Context, Controller, Key, Requeue, Source, UnreadableError, Watch, always
from cdi_async.storage.config import CONFIG_KEY, Config, active_cdi
from cdi_async.transfer.settings import Settings

ROOT_CA = "kube-root-ca.crt"
_CLUSTER_PROXY = "cluster"
_CA_POLL_SECONDS = 60  # The original of the proxy's CA is in a namespace that we do not watch.


async def reconcile(namespace: str, context: Context, key: Key) -> Requeue | None:
    if key != CONFIG_KEY:
        return None
    cache, now = context.cache, context.now()
    config, resources = cache.get(CDIConfig, key), _cdi_resources(cache)
    spec, active = Config.of(config, resources).spec, active_cdi(resources)

    exposure = _exposure(cache) if spec.upload_proxy_url_override is None else None
    authority, authority_changes_at = _proxy_ca(cache, exposure, now) if exposure else (None, None)
    cluster_proxy = None if spec.import_proxy else next(iter(cache.list(ClusterProxy, skip_unreadable=True)), None)
    with_ca = cluster_proxy if cluster_proxy and cluster_proxy.spec.trusted_ca.name else None
    login = cache.get(TlsSecret, Key(namespace, spec.import_proxy.secret_ref)) if spec.import_proxy else None
    observed = Observed(
        storage_classes={each.name for each in cache.list(StorageClass, skip_unreadable=True)},
        proxy_host=exposure.host if exposure else None,
        proxy_ca=authority,
        cluster_proxy=cluster_proxy,
        cluster_proxy_ca_usable=with_ca is not None and await proxy_ca.copy_ca(context, with_ca, namespace),
        proxy_secret_version=login.metadata.resource_version if login else "",
    )

    status = status_for(spec, observed, config.status if config else CDIConfigStatus())
    if config:
        await context.client.patch(config, changes(config, spec, status, active))
    else:
        await context.client.create(CDIConfig, new_config(spec, status, active))
    await proxy_ca.remove_copies(
        context, except_for=status.import_proxy.trusted_ca_proxy if status.import_proxy else None
    )

    waits = [(authority_changes_at - now).total_seconds()] if authority_changes_at else []
    waits += [_CA_POLL_SECONDS] if with_ca else []
    return Requeue(min(waits)) if waits else None


def _cdi_resources(cache: Cache) -> list[CDI]:
    try:
        return cache.list(CDI)
    except UnreadableError:  # Which one is active cannot be told, so none gets to replace the spec.
        return []


def _exposure(cache: Cache) -> Exposure | None:
    return find_exposure(
        cache.list(Ingress, skip_unreadable=True),
        cache.list(Route, skip_unreadable=True),
        cache.list(HTTPRoute, skip_unreadable=True),
    )


def _secret_of(ingress: Ingress) -> Key:
    return Key(ingress.namespace, next((each.secret_name for each in ingress.spec.tls if each.secret_name), ""))


def _proxy_ca(cache: Cache, exposure: Exposure, now: datetime) -> tuple[str | None, datetime | None]:
    """The PEM with which to verify the host, and when that must be looked at again."""
    route, pem = exposure.route, ""
    if isinstance(route, Ingress) and (secret := cache.get(TlsSecret, _secret_of(route))):
        pem = (secret.data.pem or b"").decode(errors="replace")
    elif isinstance(route, Route) and (root := cache.get(CaConfigMap, Key(route.namespace, ROOT_CA))):
        pem = root.data.pem
    if not pem:
        return None, None
    from cdi_async.reconcilers.config.chain import chain_for  # Megabytes that many clusters never need.

    return chain_for(exposure.host, pem, now)


def _if_served_by_an_ingress(cache: Cache, secret: TlsSecret) -> Iterable[Key]:
    ingresses = cache.list(Ingress, skip_unreadable=True)
    return (CONFIG_KEY,) if any(_secret_of(each) == secret.key for each in ingresses) else ()


def _if_the_proxys_login(cache: Cache, secret: TlsSecret) -> Iterable[Key]:
    proxies = (each.spec.import_proxy for each in cache.list(CDIConfig, skip_unreadable=True))
    return (CONFIG_KEY,) if any(each and each.secret_ref == secret.name for each in proxies) else ()


def controller(settings: Settings) -> Controller:
    here, config = settings.namespace, always(CONFIG_KEY)
    return Controller(
        CDIConfig,
        partial(reconcile, here),
        name="config",
        initial=(CONFIG_KEY,),
        workers=1,
        watches=(
            Watch(Source(CDI, optional=True), config),
            Watch(StorageClass, config, on=lambda it: it.name),
            Watch(Source(Ingress, namespace=here), config, on=lambda it: it.spec),
            Watch(Source(Route, namespace=here, optional=True), config, on=host_of),
            Watch(Source(HTTPRoute, namespace=here, optional=True), config, on=host_of),
            Watch(Source(ClusterProxy, fields=f"metadata.name={_CLUSTER_PROXY}", optional=True), config),
            Watch(Source(TlsSecret, namespace=here), _if_served_by_an_ingress, on=lambda it: it.data),
            Watch(Source(TlsSecret, namespace=here), _if_the_proxys_login),
            Watch(Source(CaConfigMap, namespace=here), config, on=lambda it: (it.data, proxy_ca.is_our_copy(it))),
        ),
    )
