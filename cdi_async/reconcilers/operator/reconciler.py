"""Reconciles the CDI resource: which one is active, its finalizer, its rollout and its status."""

import anyio
from msgspec.structs import replace

from cdi_async import installation
from cdi_async.api import names
from cdi_async.api.cdi import CDI, CDIStatus
from cdi_async.api.cdiconfig import CDIConfig
from cdi_async.errors import UserError
from cdi_async.installation import FINALIZER
from cdi_async.installation.discovery import installed_elsewhere, read_marker
from cdi_async.installation.orphan import orphan
from cdi_async.installation.ownership import installed_resource
from cdi_async.reconcilers.operator import status
from cdi_async.reconcilers.operator.applier import Applier, LiveObjects
from cdi_async.reconcilers.operator.certificates import Certificates
from cdi_async.reconcilers.operator.lifecycle import Callbacks, NotYetError
from cdi_async.reconcilers.operator.rollout import Rollout, config_map, desired_objects
from cdi_async.reconcilers.operator.settings import Settings
from cdi_async.reconcilers.operator.status import Fault, Findings
from cdi_async.reconcilers.operator.teardown import tear_down
from cdi_async.runtime import ConflictError, Context, Key, LeaseLostError, Requeue, find_condition, metadata_patch

_SOON = Requeue(0.5)
_AFTER_A_FAULT = Requeue(10)
_RESYNC = Requeue(60)
# A condition that takes one of these reasons is also an Event.
_NORMAL_EVENTS = ("DeployStarted", "DeployCompleted", "UpgradeStarted")
_WARNING_EVENTS = ("ConfigError", "DowngradeRefused", "BadPatch", "ReconcileFailed", status.IGNORED)


class Reconciler:
    def __init__(self, settings: Settings, callbacks: Callbacks) -> None:
        self._settings, self._callbacks = settings, callbacks
        self._certificates = Certificates(settings)
        self._live_objects: LiveObjects = {}
        # A pass that began before a renewal would put the old caBundle back.
        self._lock = anyio.Lock()

    async def reconcile(self, context: Context, key: Key) -> Requeue | None:
        async with self._lock:
            resource, active = await self._find(context, key)
            if resource is None:
                return _RESYNC if context.cache.get(CDI, key) else None
            if resource.terminating:
                return await self._finalize(context, resource, active=active)
            if not active:
                await _write_status(context, resource, status.inactive(resource, context.now()))
                return None
            if status.is_downgrade(resource, self._settings.version):
                refusal = status.downgrade_refused(resource, self._settings.version, context.now())
                await _write_status(context, resource, refusal)
                return None
            return await self._roll_out(context, await self._accept(context, resource))

    async def renew_certificates(self, context: Context, key: Key) -> Requeue | None:
        """Renew certificates. It runs separately, so a failing rollout or refused downgrade cannot block it."""
        async with self._lock:
            resource, active = await self._find(context, key)
            if not (resource and active and FINALIZER in resource.metadata.finalizers) or resource.terminating:
                return None
            state = await self._certificates.ensure(context, resource)
        return Requeue(min(max((state.due - context.now()).total_seconds(), 0.1), _RESYNC.after))

    async def _find(self, context: Context, key: Key) -> tuple[CDI | None, bool]:
        """The resource, unless it is gone or another namespace's; and whether it is the active one."""
        client, namespace = context.client, self._settings.namespace
        if refusal := await installed_elsewhere(client, namespace):
            context.log.error(refusal)
            return None, False
        resources = await client.list(CDI)
        marker = await read_marker(client, namespace)
        resource = next((each for each in resources if each.key == key), None)
        return resource, resource is installed_resource(resources, marker)

    async def _accept(self, context: Context, resource: CDI) -> CDI:
        """Give the active resource its finalizer and first status. A new one inherits an existing CDIConfig's spec."""
        patch = {}
        if names.CONFIG_AUTHORITY not in resource.annotations:
            patch = metadata_patch(resource, annotations={names.CONFIG_AUTHORITY: ""})
            config = await context.client.get_json(CDIConfig.kind, Key("", names.CONFIG))
            if resource.spec.config is None and config and config.get("spec"):
                patch["spec"] = {"config": config["spec"]}
        resource = await context.client.add_finalizer(await context.client.patch(resource, patch), FINALIZER)
        version, before = self._settings.version, resource.status
        if before.phase != status.rollout_phase(resource, version) or before.target_version != version:
            starting = Findings(waiting=("The components are being applied.",))
            resource = await _write_status(
                context, resource, status.rolling_out(resource, version, starting, context.now())
            )
        return resource

    async def _roll_out(self, context: Context, resource: CDI) -> Requeue:
        settings, again = self._settings, _RESYNC
        applier = Applier(context, settings, resource, self._callbacks, self._live_objects)
        try:
            await applier.ensure(config_map(settings.namespace))
            certificates = await self._certificates.ensure(context, resource)
            findings = await Rollout(context, applier, settings, resource).run(certificates)
        except (ConflictError, LeaseLostError):
            raise
        except NotYetError as error:
            findings, again = Findings(waiting=(str(error),)), _SOON
        except Exception as error:
            findings = Findings(faults=(Fault("ReconcileFailed", str(error) or type(error).__name__),))
            context.log.error("The pass failed: %s", error, exc_info=not isinstance(error, UserError))
        wanted = status.rolling_out(resource, settings.version, findings, context.now())
        resource = await _write_status(context, resource, wanted)
        if findings.ready:
            # After the status: with this annotation, upstream's version number there would read as a newer one of ours.
            annotations = {
                installation.IMPLEMENTATION: installation.OURS,
                installation.ROLLOUT: settings.rollout or None,
            }
            await context.client.patch(resource, metadata_patch(resource, annotations=annotations))
        return _AFTER_A_FAULT if findings.faults else again

    async def _finalize(self, context: Context, resource: CDI, *, active: bool) -> Requeue | None:
        if FINALIZER not in resource.metadata.finalizers:
            return None
        if active:
            if resource.status.phase != "Deleting":
                await orphan(context.client, self._settings.namespace)
                resource = await _write_status(context, resource, replace(resource.status, phase="Deleting"))
            applier = Applier(context, self._settings, resource, self._callbacks, self._live_objects)
            try:
                desired = desired_objects(resource, self._settings)
                await tear_down(context, applier, resource, desired, self._settings.namespace)
            except (ConflictError, LeaseLostError):
                raise
            except UserError as error:
                await _write_status(context, resource, status.deleting(resource, str(error), context.now()))
                return _SOON if isinstance(error, NotYetError) else _AFTER_A_FAULT
            resource = await _write_status(context, resource, replace(resource.status, phase="Deleted"))
        await context.client.remove_finalizer(resource, FINALIZER)
        return None


async def _write_status(context: Context, resource: CDI, wanted: CDIStatus) -> CDI:
    """Patch the status, and emit an Event for each condition with a new reason."""
    written = await context.client.patch_status(resource, wanted)
    emitted = set()
    for condition in wanted.conditions:
        before = find_condition(resource.status.conditions, condition.type)
        if condition.holds and condition.reason not in emitted and (not before or before.reason != condition.reason):
            emitted.add(condition.reason)
            if condition.reason in _NORMAL_EVENTS:
                context.events.normal(resource, condition.reason, condition.message)
            elif condition.reason in _WARNING_EVENTS:
                context.events.warning(resource, condition.reason, condition.message)
    if wanted.phase != resource.status.phase:
        context.log.info("The phase is now %s", wanted.phase, extra={"object": resource.name})
    return written
