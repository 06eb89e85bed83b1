"""Runs an importer for each claim whose annotations name a source."""

from cdi_async.api import names
from cdi_async.api.cdiconfig import ImportProxy
from cdi_async.api.conditions import Reason
from cdi_async.api.core import Pod
from cdi_async.api.storage import Claim
from cdi_async.installation.settings import Settings
from cdi_async.protocol import jobs
from cdi_async.protocol.outcomes import Result
from cdi_async.runtime import Context, Controller, Key
from cdi_async.storage import import_source, object_names
from cdi_async.storage.config import Config
from cdi_async.storage.requests import Request, is_archive
from cdi_async.transfer import node_pull, pod_resources
from cdi_async.transfer.blockers import BlockedError
from cdi_async.transfer.pod import Container, PodPlan, claim_mount, spool_of, volume_of
from cdi_async.transfer.pod_status import PodReport, report
from cdi_async.transfer.reconciler import Filler
from cdi_async.transfer.source_access import access

_ROLE = names.IMPORTER_ROLE


def pod_plan(claim: Claim, config: Config, scratch_claim: str | None, cluster_authorities: str | None) -> PodPlan:
    annotations = claim.annotations
    origin, mounts, environment = access(annotations, config, cluster_authorities)
    scratch, spool = spool_of(claim, scratch_claim)
    by_node = origin.kind == "node"
    importer = Container(
        name=_ROLE,
        command=("cdi-async", "worker", "import"),
        job=jobs.ImportJob(origin=origin, volume=volume_of(claim, config), scratch=scratch),
        mounts=(claim_mount(claim), spool, *mounts, *([node_pull.SHARED] if by_node else [])),
        environment=environment,
    )
    if not by_node:
        return PodPlan(role=_ROLE, containers=(importer,))
    return PodPlan(
        role=_ROLE,
        first=(node_pull.INSTALL_BUSYBOX,),
        containers=(importer, node_pull.disk_server(annotations)),
        node_selector=node_pull.node_selector(annotations),
    )


class ImportFiller(Filler):
    serves = (Request.IMPORT,)
    role = _ROLE
    pod_name_key = names.IMPORT_POD_NAME

    def default_pod_name(self, claim: str) -> str:
        return object_names.import_pod(claim)

    async def check(self, context: Context, claim: Claim) -> None:
        annotations = claim.annotations
        if message := import_source.unsupported(annotations):
            raise BlockedError(Reason("UnsupportedSource", message))
        if import_source.origin_kind(annotations) != "none" and not annotations.get(names.IMPORT_ENDPOINT):
            raise BlockedError(
                Reason("ErrClaimNotValid", f"No URL is given. Put it in the annotation {names.IMPORT_ENDPOINT}.")
            )
        if is_archive(claim) and claim.spec.block:
            raise BlockedError(
                Reason("ErrClaimNotValid", "An archive cannot go on a Block volume. Use a Filesystem one.")
            )

    async def prepare(self, context: Context, claim: Claim, config: Config, scratch_claim: str | None) -> PodPlan:
        authorities = None
        if import_source.origin_kind(claim.annotations) not in ("none", "node"):
            name, home = object_names.proxy_authorities(claim.name), self.settings.namespace
            authorities = await pod_resources.copy_cluster_authorities(context.client, claim, name, _ROLE, config, home)
        return pod_plan(claim, config, scratch_claim, authorities)

    async def maintain(self, context: Context, claim: Claim, pod: Pod, config: Config) -> dict[str, str]:
        # The pod has a copy of the cluster's authorities, and the original may have been put right since.
        name, reason = object_names.proxy_authorities(claim.name), report(pod).reason
        if reason.name == "Error" and "certificate" in reason.message:
            home = self.settings.namespace
            await context.client.verify_current(claim, unchanged=True)  # If it is filled by now, the copy would stay.
            await pod_resources.copy_cluster_authorities(context.client, claim, name, _ROLE, config, home)
        return {}

    async def remove_companions(self, context: Context, claim: Key, claim_uid: str) -> None:
        # With no CA configured there is no copy to remove; one from an earlier setting goes with its claim.
        if (Config.cached(context.cache).status.import_proxy or ImportProxy()).trusted_ca_proxy:
            copy = Key(claim.namespace, object_names.proxy_authorities(claim.name))
            await pod_resources.remove_config_map(context.client, copy, claim_uid)

    def announce(self, context: Context, claim: Claim, observed: PodReport) -> None:
        if observed.outcome and observed.outcome.result is Result.COMPLETE:
            context.events.normal(claim, "ImportSucceeded", "Import Successful")
        elif observed.trouble:
            context.events.warning(claim, "ErrImportFailed", observed.reason.message)


def controller(settings: Settings) -> Controller:
    return ImportFiller(settings).controller("import")
