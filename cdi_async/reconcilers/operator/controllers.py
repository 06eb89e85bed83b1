"""The operator's controllers, and everything that wakes them."""

from collections.abc import Iterable
from typing import Any

from cdi_async import installation
from cdi_async.api import names
from cdi_async.api.cdi import CDI
from cdi_async.api.cdiconfig import CDIConfig
from cdi_async.api.core import Pod
from cdi_async.reconcilers.operator import certificates, definitions
from cdi_async.reconcilers.operator.callbacks import CALLBACKS
from cdi_async.reconcilers.operator.components import POD_SELECTOR
from cdi_async.reconcilers.operator.lifecycle import Callbacks
from cdi_async.reconcilers.operator.manifests import PRUNED
from cdi_async.reconcilers.operator.reconciler import Reconciler
from cdi_async.reconcilers.operator.settings import Settings
from cdi_async.runtime import Cache, Controller, Key, Resource, Source, Watch, WatchTiming, metadata_only

# The operator makes the very CRDs that it watches, and an installation waits for it to notice them.
TIMING = WatchTiming(probe=0.3)


def controllers(settings: Settings, callbacks: Callbacks = CALLBACKS) -> list[Controller]:
    namespace, reconciler = settings.namespace, Reconciler(settings, callbacks)
    ours = {*certificates.secrets_in_use(settings), *certificates.BUNDLES, names.CONFIG_MAP}

    def if_ours(cache: Cache, changed: Resource) -> Iterable[Key]:
        return _every_resource(cache, changed) if changed.name in ours else ()

    resources = Source(CDI, optional=True)
    stored: list[Watch[Any]] = [
        Watch(Source(metadata_only(kind), namespace=namespace), if_ours)
        for kind in (installation.SECRET, installation.CONFIG_MAP)
    ]
    watches: list[Watch[Any]] = [
        Watch(
            Source(metadata_only(kind), namespace=namespace, labels=installation.CREATE_VERSION_LABEL), _every_resource
        )
        for kind in PRUNED
    ]
    watches += [
        Watch(Source(Pod, namespace=namespace, labels=POD_SELECTOR), _every_resource, on=lambda pod: pod.status),
        Watch(Source(metadata_only(CDIConfig.kind), optional=True), _every_resource, on=lambda _: None),
    ]
    return [
        definitions.controller(settings, callbacks),
        Controller(
            resources, reconciler.reconcile, name="operator", watches=(*stored, *watches), workers=1, timeout=120
        ),
        Controller(
            resources, reconciler.renew_certificates, name="certificates", watches=stored, workers=1, timeout=240
        ),
    ]


def _every_resource(cache: Cache, _: Resource) -> Iterable[Key]:
    return [resource.key for resource in cache.list(CDI, skip_unreadable=True)]
