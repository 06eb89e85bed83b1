"""Carries out a cron's polls. Whatever needs the network is asked by a pod in the cron's namespace."""

from datetime import datetime
from typing import NamedTuple

from cdi_async.api import names
from cdi_async.api.conditions import Reason
from cdi_async.api.core import ConfigMap, Pod, Secret
from cdi_async.api.dataimportcron import DataImportCron
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim
from cdi_async.clone.authorization import denial, may_clone, service_account
from cdi_async.installation.settings import Settings
from cdi_async.protocol.outcomes import Version
from cdi_async.reconcilers.dataimportcron import manifests, polls
from cdi_async.reconcilers.dataimportcron.queue import ASK_AGAIN_SECONDS, PollQueue
from cdi_async.reconcilers.dataimportcron.status import NOT_AUTHORIZED
from cdi_async.runtime import Client, Context, Key
from cdi_async.storage import object_names
from cdi_async.storage.claim_state import Annotations
from cdi_async.storage.config import Config
from cdi_async.transfer import blockers, pod_resources
from cdi_async.transfer.event_lookup import EventLookup, age, look_again
from cdi_async.transfer.pod_status import PodReport
from cdi_async.transfer.source_access import access

_WOKEN_BY_THE_POD = 30.0


class Poll(NamedTuple):
    annotations: Annotations  # For the cron.
    wait: float  # Seconds until it needs another look.
    good: bool = False  # The source has answered just now.
    queued: bool = False


async def authorize(client: Client, cron: DataImportCron) -> None:
    """We create the DataVolume, so admission sees only our own rights. This asks about the cron's."""
    if not (claim := manifests.source_of(cron).pvc):
        return
    source = claim.key(cron.namespace)
    user = service_account(cron.namespace, cron.spec.service_account_name)
    if not await may_clone(client, user, source, cron.namespace):
        message = f"{NOT_AUTHORIZED.message}: {denial(user, source.namespace)}"
        raise blockers.BlockedError(NOT_AUTHORIZED._replace(message=message))


class Poller:
    def __init__(self, settings: Settings, queue: PollQueue) -> None:
        self._settings, self._queue = settings, queue
        self._event_lookup = EventLookup()

    async def advance(self, context: Context, cron: DataImportCron, volume: DataVolume | None) -> Poll:
        """A pod is removed only in the pass after its answer was recorded, so a crash loses nothing."""
        now = context.now()
        pod = context.cache.get(Pod, Key(cron.namespace, manifests.poller_name(cron)))
        if pod and cron.controls(pod):
            if pod.annotations.get(names.POLL_TURN) == polls.turn(cron) and not pod.terminating:
                return await self._follow(context, cron, pod)
            await _remove(context, cron, pod)
            return Poll({}, _WOKEN_BY_THE_POD)
        if (left := (polls.due(cron, volume) - now).total_seconds()) > 0:
            return Poll({}, left)
        try:
            if reference := manifests.source_of(cron).pvc:
                await authorize(context.client, cron)
                return _concluded(cron, _claim_version(context, reference.key(cron.namespace)), now)
            return await self._start(context, cron)
        except blockers.BlockedError as blocked:
            return _concluded(cron, blocked.reason.message, now)

    async def _start(self, context: Context, cron: DataImportCron) -> Poll:
        config, pod = Config.cached(context.cache), Key(cron.namespace, manifests.poller_name(cron))
        if cron.key not in self._queue and (missing := await _missing_mount(context.client, cron, config)):
            return Poll({names.POLL_ERROR: missing}, look_again(cron, context.now()).after)
        # An error that is not a failed poll's was about what has been found to exist.
        annotations: Annotations = {} if names.POLL_FAILURES in cron.annotations else {names.POLL_ERROR: None}
        if not self._queue.admit(context.cache, cron.key, pod):
            return Poll(annotations, ASK_AGAIN_SECONDS, queued=True)
        try:
            if await blockers.own_or_absent(context.client, Pod, pod.name, cron):
                return Poll({}, 1)  # The cache is behind.
            await self._create(context.client, cron, pod.name, config)
        except blockers.BlockedError:
            self._queue.release(pod)
            raise
        return Poll(annotations, _WOKEN_BY_THE_POD)

    async def _create(self, client: Client, cron: DataImportCron, name: str, config: Config) -> None:
        authorities = None
        if not manifests.by_node(cron):
            authorities = await pod_resources.copy_cluster_authorities(
                client, cron, object_names.proxy_authorities(name), names.POLLER_ROLE, config, self._settings.namespace
            )
        await blockers.create(
            client, Pod, manifests.poller(cron, polls.turn(cron), authorities, config, self._settings)
        )

    async def _follow(self, context: Context, cron: DataImportCron, pod: Pod) -> Poll:
        now = context.now()
        observed = await self._event_lookup.report_on(pod, context.client, now)
        late = age(pod, now) > manifests.poll_seconds(cron)
        found = polls.answer(pod, observed, by_node=manifests.by_node(cron), late=late)
        if isinstance(found, PodReport):
            return Poll({names.POLL_ERROR: found.reason.message} if found.trouble else {}, look_again(pod, now).after)
        return _concluded(cron, found, now)


def _concluded(cron: DataImportCron, found: Version | str, now: datetime) -> Poll:
    annotations = polls.failed(cron, found, now) if isinstance(found, str) else polls.succeeded(cron, found, now)
    wait = (polls.moment(annotations[names.NEXT_POLL]) - now).total_seconds()
    return Poll(annotations, wait, good=isinstance(found, Version))


def _claim_version(context: Context, key: Key) -> Version:
    if not (claim := context.cache.get(Claim, key)):
        message = f"PVC {key.name} does not exist in namespace {key.namespace}. Create it."
        raise blockers.BlockedError(Reason(message=message))
    return Version(digest=f"uid:{claim.metadata.uid}")


async def _missing_mount(client: Client, cron: DataImportCron, config: Config) -> str | None:
    """The kubelet would say so too, but it takes up to two minutes to notice when that is put right."""
    if client.dry_run:
        return None
    for mount in access(manifests.import_annotations_of(cron), config, None).mounts:
        secret = mount.source.get("secret")
        kind: pod_resources.Companion = Secret if secret else ConfigMap
        name = secret["secretName"] if secret else mount.source["configMap"]["name"]
        if not await pod_resources.exists(client, kind, Key(cron.namespace, name)):
            return (
                f"{kind.kind.name} {name} does not exist in namespace {cron.namespace}. "
                "Create it, and the poll goes on by itself."
            )
    return None


async def _remove(context: Context, cron: DataImportCron, pod: Pod) -> None:
    if pod.terminating:
        return
    if (proxy := Config.cached(context.cache).status.import_proxy) and proxy.trusted_ca_proxy:
        copy = Key(cron.namespace, object_names.proxy_authorities(pod.name))
        await pod_resources.remove_config_map(context.client, copy, cron.metadata.uid)
    await context.client.delete(pod)
