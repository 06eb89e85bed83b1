"""`cdi-async run`."""

import gc
import logging
from contextlib import AsyncExitStack
from typing import Annotated

import typer

from cdi_async import reconcilers
from cdi_async.api import names
from cdi_async.cli import logs, process
from cdi_async.cli.options import (
    HealthAddress,
    InstallNamespace,
    Kubeconfig,
    KubeContext,
    LogLevel,
    MetricsAddress,
    MetricsAuthenticated,
    MetricsTlsDirectory,
    check_metrics_options,
    checked_by,
    choice_option,
)
from cdi_async.net import footprint
from cdi_async.reconcilers import PullPolicy
from cdi_async.transfer.settings import DEFAULT_NAMESPACE, DEFAULT_PULL_POLICY, DEFAULT_WORKER_IMAGE

log = logging.getLogger(__name__)

_PULL_POLICY = PullPolicy(DEFAULT_PULL_POLICY)


def run(
    kubeconfig: Kubeconfig = None,
    context: KubeContext = None,
    namespace: InstallNamespace = DEFAULT_NAMESPACE,
    controllers: Annotated[
        str | None,
        typer.Option(
            metavar="a,b",
            callback=checked_by(reconcilers.chosen),
            help=f"Default: {', '.join(reconcilers.CONTROLLERS)}.",
        ),
    ] = None,
    workers: Annotated[
        int, typer.Option(metavar="N", min=1, max=1000, help="How many objects each controller works on at once.")
    ] = 16,
    health_address: HealthAddress = None,
    metrics_address: MetricsAddress = None,
    metrics_authenticated: MetricsAuthenticated = False,
    metrics_tls_dir: MetricsTlsDirectory = None,
    worker_image: Annotated[
        str, typer.Option(metavar="IMAGE", help="The image of the pods that move data.")
    ] = DEFAULT_WORKER_IMAGE,
    worker_pull_policy: Annotated[PullPolicy, choice_option(PullPolicy, "When nodes pull that image.")] = _PULL_POLICY,
    log_level: LogLevel = logs.Level.INFO,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Take no Lease and write nothing; log what would change.")
    ] = False,
    sandbox: Annotated[
        bool, typer.Option("--sandbox", help="Start a throwaway API server with samples, and run against that.")
    ] = False,
) -> None:
    """Run the controllers against a cluster."""
    logs.configure(log_level, dry_run=dry_run)
    selected = reconcilers.chosen(controllers or reconcilers.CONTROLLERS)
    check_metrics_options(metrics_address, metrics_tls_dir, authenticated=metrics_authenticated)
    if sandbox and (kubeconfig or context):
        raise typer.BadParameter(
            "--sandbox brings its own cluster. Leave out either it, or --kubeconfig and --context."
        )

    async def main() -> None:
        from cdi_async.cli.listening import MetricsLogin, probes
        from cdi_async.runtime import MissingApiError
        from cdi_async.tasks import background

        async with AsyncExitStack() as stack:
            demo = None
            if sandbox:
                from cdi_async.sandbox.demo import open_demo

                demo = await stack.enter_async_context(open_demo(namespace, selected))
            cluster = demo.kubeconfig if demo else kubeconfig
            manager = reconcilers.create_manager(
                selected,
                kubeconfig=cluster,
                context=context,
                namespace=namespace,
                workers=workers,
                worker_image=worker_image,
                worker_pull_policy=worker_pull_policy,
                dry_run=dry_run,
            )
            login = MetricsLogin(metrics_tls_dir, cluster, context) if metrics_tls_dir else None
            url = await stack.enter_async_context(
                probes(manager.routes(), health_address, metrics_address, login=login, local=sandbox)
            )

            async def announce() -> None:  # After the sync, so that a failed start prints only its error.
                await manager.synced()
                log.info("Caches are filled", extra={"health": url})
                if demo:
                    await demo.show(changes_expected=not dry_run)

            (await stack.enter_async_context(background())).start_soon(announce)
            try:
                await manager.run()
            except MissingApiError as error:
                if error.kind.group != names.GROUP:
                    raise
                remedy = "Install the CRDs: cdi-async crds | kubectl apply --server-side -f -"
                raise MissingApiError(error.kind, remedy=remedy) from error

    footprint.import_aiohttp()
    gc.set_threshold(20_000)  # At Python's 700, the collector keeps walking modules and caches that hold no garbage.
    process.serve(main)


def register(app: typer.Typer) -> None:
    app.command()(run)
