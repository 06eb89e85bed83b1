"""Applies every object that a CDI resource needs, prunes the rest, and reports what is not ready."""

from cdi_async import installation
from cdi_async.api import names
from cdi_async.api.cdi import CDI
from cdi_async.api.cdiconfig import CDIConfig
from cdi_async.api.core import Pod
from cdi_async.installation import API_SERVICE, DEPLOYMENT
from cdi_async.reconcilers.operator import components, rbac, readiness, webhooks
from cdi_async.reconcilers.operator.applier import Applier, WriteError
from cdi_async.reconcilers.operator.certificates import CertificateState
from cdi_async.reconcilers.operator.customize import BadPatchError, customized, unused_patches
from cdi_async.reconcilers.operator.manifests import KINDS, PRUNED, key_of, manifest
from cdi_async.reconcilers.operator.settings import Settings
from cdi_async.reconcilers.operator.status import Fault, Findings, ignored_settings
from cdi_async.runtime import Context, Json, Key, metadata_only


def config_map(namespace: str) -> Json:
    """The ConfigMap that marks the installation. Its owner is the active CDI resource."""
    return manifest(installation.CONFIG_MAP, names.CONFIG_MAP, namespace)


def desired_objects(resource: CDI, settings: Settings, ca_bundle: str = "", priority_class: str = "") -> list[Json]:
    """The installation's objects before any customizing, in the order in which they are applied."""
    return [
        *rbac.objects(settings.namespace, metrics_authenticated=settings.metrics_authenticated),
        *components.services(settings),
        *webhooks.webhook_configurations(resource.spec, settings.namespace, ca_bundle),
        *components.deployments(resource.spec, settings, priority_class),
        webhooks.api_service(settings.namespace, ca_bundle),
    ]


class Rollout:
    def __init__(self, context: Context, applier: Applier, settings: Settings, resource: CDI) -> None:
        self._context, self._applier, self._settings, self._resource = context, applier, settings, resource
        self._waiting: list[str] = []
        self._faults: list[Fault] = []
        self._rolled_out: set[str] = set()

    async def run(self, certificates: CertificateState) -> Findings:
        spec, priority_class = self._resource.spec, await self._priority_class()
        desired = desired_objects(self._resource, self._settings, certificates.ca_bundle, priority_class)
        ignored = ignored_settings(spec, unused_patches(desired, spec.customize_components))
        if spec.priority_class and not priority_class:
            ignored += (f"priorityClass, because there is no PriorityClass {spec.priority_class}",)
        if certificates.config_error:
            self._faults.append(Fault("ConfigError", certificates.config_error))

        await self._remove_unwanted_webhooks(desired)
        for body in desired:
            try:
                await self._apply(customized(body, spec.customize_components))
            except BadPatchError as error:
                self._faults.append(Fault("BadPatch", str(error)))
            except WriteError as error:
                self._faults.append(Fault("ReconcileFailed", str(error)))
        await self._check_dependencies()
        if not self._waiting and not self._faults:
            await self._prune(desired)
        return Findings(waiting=tuple(self._waiting), faults=tuple(self._faults), ignored=ignored)

    async def _apply(self, desired: Json) -> None:
        kind, key = KINDS[desired["kind"]], key_of(desired)
        # An APIService that nothing serves breaks discovery for the whole cluster.
        early = kind == API_SERVICE and installation.API_SERVER not in self._rolled_out
        if early and not await self._applier.read(kind, key):
            return
        live = await self._applier.ensure(desired)
        if live["metadata"].get("deletionTimestamp"):
            self._waiting.append(f"{kind.name} {key.name} is being deleted, and is made again once it is gone.")
        elif kind == DEPLOYMENT and readiness.is_rolled_out(live):
            self._rolled_out.add(key.name)
        elif kind == DEPLOYMENT:
            pods = [pod for pod in self._context.cache.list(Pod) if pod.labels.get(names.ROLE_LABEL) == key.name]
            self._waiting.append(readiness.rollout_problem(key.name, live, sorted(pods, key=lambda pod: pod.name)))
        elif kind == API_SERVICE and (reason := readiness.availability_problem(live)):
            self._waiting.append(reason)

    async def _priority_class(self) -> str:
        name = self._resource.spec.priority_class or components.DEFAULT_PRIORITY_CLASS
        return name if await self._context.client.get_json(installation.PRIORITY_CLASS, Key("", name)) else ""

    async def _remove_unwanted_webhooks(self, desired: list[Json]) -> None:
        """Runs before the rollout: a webhook whose handler is gone would fail every write that it covers."""
        wanted = {(body["kind"], key_of(body)) for body in desired}
        for kind in installation.WEBHOOKS:
            for found in await self._context.client.list(metadata_only(kind), labels=installation.ENDPOINT_SELECTOR):
                if (kind.name, found.key) not in wanted and not found.terminating:
                    await self._applier.prune(found, foreground=False)

    async def _check_dependencies(self) -> None:
        cache, own = self._context.cache, self._settings.proxy_tls_secret
        if own and not cache.get(metadata_only(installation.SECRET), Key(self._settings.namespace, own)):
            self._waiting.append(f"Secret {own}, the upload proxy's certificate, is not in {self._settings.namespace}.")
        config_key = Key("", names.CONFIG)
        if not await self._context.client.get(metadata_only(CDIConfig.kind), config_key):
            self._waiting.append(f"The controller has not made CDIConfig {names.CONFIG} yet.")

    async def _prune(self, desired: list[Json]) -> None:
        wanted = {(body["kind"], key_of(body)) for body in desired}
        for kind in PRUNED:
            for found in self._context.cache.list(metadata_only(kind)):
                if self._resource.controls(found) and not found.terminating and (kind.name, found.key) not in wanted:
                    await self._applier.prune(found)
        if self._resource.status.phase == "Upgrading":
            await self._prune_upstream_pollers()

    async def _prune_upstream_pollers(self) -> None:
        """Delete the CronJobs and Jobs with which upstream CDI polls for DataImportCrons."""
        client, namespace = self._context.client, self._settings.namespace
        for kind in (installation.CRON_JOB, installation.JOB):
            for found in await client.list(metadata_only(kind), namespace, labels=names.CRON_LABEL):
                if self._resource.controls(found):
                    await self._applier.prune(found, foreground=False)
