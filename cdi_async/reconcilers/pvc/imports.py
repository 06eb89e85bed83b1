"""Runs an importer for each claim whose annotations name a source."""

from cdi_async.api import names
from cdi_async.api.conditions import Reason
from cdi_async.api.core import Pod
from cdi_async.api.storage import Claim
from cdi_async.protocol import jobs
from cdi_async.runtime import Controller, Key
from cdi_async.storage import import_source, stages
from cdi_async.storage.claim_state import Annotations
from cdi_async.storage.config import Config
from cdi_async.storage.object_names import proxy_authorities
from cdi_async.storage.requests import Request, is_archive
from cdi_async.transfer import node_pull, pod_resources, proxy_login, scratch, vddk
from cdi_async.transfer.blockers import BlockedError
from cdi_async.transfer.context import WorkerContext
from cdi_async.transfer.pod import Container, PodPlan, claim_mount, spool_of, volume_of
from cdi_async.transfer.pod_status import report
from cdi_async.transfer.reconciler import Transfer, TransferReconciler
from cdi_async.transfer.settings import Settings
from cdi_async.transfer.source_access import access

_ROLE = names.IMPORTER_ROLE


async def _check(_: WorkerContext, claim: Claim) -> None:
    annotations = claim.annotations
    if message := import_source.unsupported(annotations):
        raise BlockedError(Reason("UnsupportedSource", message))
    if import_source.origin_kind(annotations) != "none" and not annotations.get(names.IMPORT_ENDPOINT):
        message = f"No URL is given. Put it in the annotation {names.IMPORT_ENDPOINT}."
        raise BlockedError(Reason("ErrClaimNotValid", message))
    if problem := stages.problem(claim):
        raise BlockedError(problem)
    if is_archive(claim) and claim.spec.block:
        raise BlockedError(Reason("ErrClaimNotValid", "An archive cannot go on a Block volume. Use a Filesystem one."))


async def _pod(context: WorkerContext, claim: Claim) -> PodPlan:
    kind = import_source.origin_kind(claim.annotations)
    library = await vddk.setup_for(context, claim) if kind == "vddk" else None
    authorities = None if kind in import_source.WITHOUT_NETWORK else await _copy_authorities(context, claim)
    plan = await proxy_login.add_to(context, claim, pod_plan(claim, context.config, authorities))
    return vddk.with_library(plan, library) if library else plan


def pod_plan(claim: Claim, config: Config, cluster_authorities: str | None) -> PodPlan:
    annotations = claim.annotations
    origin, mounts, environment = access(annotations, config, cluster_authorities)
    space, spool = spool_of(claim, scratch.name_if_needed(claim))
    by_node, stage = origin.kind == "node", stages.checkpoint_of(claim)
    checkpoint = jobs.Checkpoint(current=stage.current, previous=stage.previous) if stage else None
    importer = Container(
        name=_ROLE,
        command=("cdi-async", "worker", "import"),
        job=jobs.ImportJob(origin=origin, volume=volume_of(claim, config), scratch=space, checkpoint=checkpoint),
        mounts=(claim_mount(claim), spool, *mounts, *([node_pull.SHARED] if by_node else [])),
        environment=environment,
    )
    if not by_node:
        return PodPlan(role=_ROLE, containers=(importer,))
    return PodPlan(
        role=_ROLE,
        init_containers=(node_pull.INSTALL_BUSYBOX,),
        containers=(importer, node_pull.disk_server(annotations)),
        node_selector=node_pull.node_selector(annotations),
    )


async def _resources(context: WorkerContext, claim: Claim, pod: Pod) -> Annotations:
    await proxy_login.restore(context, claim, pod)
    # The pod has a copy of the cluster's authorities, and the original may have been put right since.
    if "certificate" in report(pod).reason.message:
        await context.client.verify_current(claim, unchanged=True)  # If it is filled by now, the copy would stay.
        await _copy_authorities(context, claim)
    return {}


async def _copy_authorities(context: WorkerContext, claim: Claim) -> str | None:
    return await pod_resources.copy_cluster_authorities(context, claim, proxy_authorities(claim.name), _ROLE)


async def _remove_authorities(context: WorkerContext, claim: Key, uid: str) -> None:
    await pod_resources.remove_cluster_authorities(context, Key(claim.namespace, proxy_authorities(claim.name)), uid)


IMPORT = Transfer(
    request=Request.IMPORT,
    check=_check,
    pod=_pod,
    resources=_resources,
    is_outdated=vddk.is_outdated,
    remove_uncached=_remove_authorities,
)


def controller(settings: Settings) -> Controller:
    reconciler = TransferReconciler(IMPORT)
    return reconciler.controller(settings, reconciler.reconcile)
