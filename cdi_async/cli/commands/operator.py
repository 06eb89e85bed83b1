"""`cdi-async operator`."""

from typing import Annotated

import typer

from cdi_async.api import names
from cdi_async.cli import logs, process
from cdi_async.cli.options import (
    HealthAddress,
    InstallNamespace,
    Kubeconfig,
    KubeContext,
    LogLevel,
    MetricsAddress,
    choice_option,
)
from cdi_async.reconcilers import PullPolicy
from cdi_async.transfer.settings import DEFAULT_NAMESPACE


def operator(
    image: Annotated[
        str, typer.Option("--image", metavar="IMAGE", help="The image of the components and workers: this version's.")
    ],
    kubeconfig: Kubeconfig = None,
    context: KubeContext = None,
    namespace: InstallNamespace = DEFAULT_NAMESPACE,
    pull_policy: Annotated[
        PullPolicy, choice_option(PullPolicy, "Unless the CDI resource has one.")
    ] = PullPolicy.IF_NOT_PRESENT,
    proxy_tls_secret: Annotated[
        str, typer.Option(metavar="NAME", help="A TLS Secret of your own for the upload proxy to serve.")
    ] = "",
    proxy_service: Annotated[
        str, typer.Option(metavar="JSON", help="The type, port and annotations of the upload proxy's Service.")
    ] = "{}",
    resources: Annotated[
        str, typer.Option(metavar="JSON", help="The containers' requests and limits, by the Deployment's name.")
    ] = "{}",
    rollout: Annotated[
        str, typer.Option(metavar="ID", help="Put on the CDI resource once these options are in effect.")
    ] = "",
    health_address: HealthAddress = None,
    metrics_address: MetricsAddress = None,
    log_level: LogLevel = logs.Level.INFO,
) -> None:
    """Keep the installation running.

    It installs the CRDs, and the components that the CDI resource asks for. The Helm chart runs this.
    """
    import msgspec

    from cdi_async.cli.listening import probes
    from cdi_async.reconcilers.operator.controllers import TIMING, controllers
    from cdi_async.reconcilers.operator.settings import ProxyService, Settings
    from cdi_async.runtime import Json, Lease, Manager

    logs.configure(log_level)
    try:
        by_deployment = msgspec.json.decode(resources, type=dict[str, Json])
    except msgspec.DecodeError as error:
        raise typer.BadParameter(
            f'--resources is not like {{"cdi-deployment": {{"limits": ...}}}}: {error}.'
        ) from error
    try:
        exposure = msgspec.json.decode(proxy_service, type=ProxyService)
    except msgspec.DecodeError as error:
        raise typer.BadParameter(f'--proxy-service is not like {{"type": "NodePort"}}: {error}.') from error
    settings = Settings(
        namespace=namespace,
        image=image,
        pull_policy=pull_policy.value,
        proxy_tls_secret=proxy_tls_secret,
        proxy_service=exposure,
        resources=by_deployment,
        rollout=rollout,
    )

    async def main() -> None:
        lease = Lease(namespace, names.OPERATOR_LEASE)
        manager = Manager(controllers(settings), kubeconfig=kubeconfig, context=context, lease=lease, timing=TIMING)
        async with probes(manager.routes(), health_address, metrics_address):
            await manager.run()

    process.serve(main)


def register(app: typer.Typer) -> None:
    app.command()(operator)
