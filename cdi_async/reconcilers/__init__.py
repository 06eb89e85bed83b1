"""CDI's controllers, put together. They never import one another: they meet in the API.

Every worker pod imports this module, so it imports them late.
"""

from __future__ import annotations

import dataclasses
import importlib
import os
import re
from collections.abc import Iterable
from enum import StrEnum
from typing import TYPE_CHECKING

from cdi_async.api import names
from cdi_async.errors import UserError
from cdi_async.transfer.settings import DEFAULT_NAMESPACE, DEFAULT_PULL_POLICY, DEFAULT_WORKER_IMAGE, Settings

if TYPE_CHECKING:
    from cdi_async.runtime import Controller, Manager, Task
    from cdi_async.runtime.auth.locate import HostConfiguration

# Each name, and the modules in `reconcilers` whose `controller(settings)` it stands for.
_MODULES = {
    "datasource": ("datasource",),
    "config": ("config",),
    "storageprofile": ("storageprofile",),
    "datavolume": ("datavolume", "populator"),  # DataVolumes on CSI storage need the populators.
    "progress": ("pvc.progress",),
    "import": ("pvc.imports",),
    "upload": ("pvc.upload",),
    "clone": ("pvc.host_clone",),
    "dataimportcron": ("dataimportcron",),
}
CONTROLLERS: tuple[str, ...] = tuple(_MODULES)
# The module in `monitoring` whose `collector()` describes a controller's objects.
_COLLECTORS = {"datavolume": "volumes", "dataimportcron": "crons", "storageprofile": "storage_profiles"}


class PullPolicy(StrEnum):
    ALWAYS = "Always"
    IF_NOT_PRESENT = "IfNotPresent"
    NEVER = "Never"


def chosen(controllers: str | Iterable[str]) -> list[str]:
    """The names, tidied and each once. An unknown one is refused."""
    given = controllers.split(",") if isinstance(controllers, str) else controllers
    wanted = list(dict.fromkeys(filter(None, (name.strip().lower() for name in given))))
    if "operator" in wanted:
        raise UserError("The operator has a Lease and rights of its own. Run it apart, with cdi-async operator.")
    unknown = [name for name in wanted if name not in _MODULES]
    if unknown or not wanted:
        problem = f"There is no controller {unknown[0]!r}" if unknown else "No controller is named"
        raise UserError(f"{problem}. Choose among {', '.join(CONTROLLERS)}.")
    return wanted


def checked_namespace(name: str) -> str:
    if not re.fullmatch(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?", name):
        raise UserError(f"{name!r} is not a namespace's name. Use up to 63 of a-z, 0-9 and '-'.")
    return name


def _pull_policy(name: str) -> PullPolicy:
    if found := next((policy for policy in PullPolicy if policy.lower() == name.lower()), None):
        return found
    raise UserError(f"There is no pull policy {name!r}. Choose among {', '.join(PullPolicy)}.")


def create_manager(
    controllers: str | Iterable[str] = CONTROLLERS,
    *,
    kubeconfig: str | os.PathLike[str] | None = None,
    context: str | None = None,
    namespace: str = DEFAULT_NAMESPACE,
    workers: int | None = None,
    worker_image: str = DEFAULT_WORKER_IMAGE,
    worker_pull_policy: str = DEFAULT_PULL_POLICY,
    dry_run: bool = False,
    extra: Iterable[Controller] = (),
    configuration: HostConfiguration = None,
    tasks: Iterable[Task] = (),
) -> Manager:
    """What `cdi-async run` runs, with arguments like its flags.

    `extra` controllers and `tasks` share its caches and its Lease. The Lease is the one that CDI's own controller uses,
    so the two never work at the same time.
    """
    from cdi_async.monitoring.transfers import TransferMetrics
    from cdi_async.runtime import Lease, Manager

    transfers, selected = TransferMetrics(), chosen(controllers)
    pull_policy = _pull_policy(worker_pull_policy).value
    settings = Settings(checked_namespace(namespace), worker_image, pull_policy, count_transfer=transfers.record)
    modules = [module for name in selected for module in _MODULES[name]]
    ours = [importlib.import_module(f"{__name__}.{module}").controller(settings) for module in modules]
    if workers is not None:
        ours = [dataclasses.replace(controller, workers=workers) for controller in ours]
    monitored = [_COLLECTORS[name] for name in selected if name in _COLLECTORS]
    collectors = [importlib.import_module(f"cdi_async.monitoring.{module}").collector() for module in monitored]
    manager = Manager(
        [*ours, *extra],
        kubeconfig=kubeconfig,
        context=context,
        configuration=configuration,
        lease=Lease(namespace, names.CONTROLLER_LEASE),
        dry_run=dry_run,
        tasks=[*(collector.task for collector in collectors), *tasks],
    )
    for collector in (*collectors, *transfers.collectors):
        manager.registry.register(collector)
    return manager
