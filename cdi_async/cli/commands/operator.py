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
    MetricsAuthenticated,
    MetricsTlsDirectory,
    check_metrics_options,
    choice_option,
)
from cdi_async.net import footprint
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
    metrics_authenticated: MetricsAuthenticated = False,
    metrics_tls_dir: MetricsTlsDirectory = None,
    log_level: LogLevel = logs.Level.INFO,
) -> None:
    """Keep the installation running.

    It installs the CRDs, and the components that the CDI resource asks for. The Helm chart runs this.
    """
    footprint.import_aiohttp()
    import msgspec

    from cdi_async.cli.listening import MetricsLogin, probes
    from cdi_async.monitoring import operator as monitoring
    from cdi_async.reconcilers.operator.certificates import secrets_in_use
    from cdi_async.reconcilers.operator.controllers import TIMING, controllers
    from cdi_async.reconcilers.operator.settings import ProxyService, Settings
    from cdi_async.runtime import Json, Lease, Manager

    logs.configure(log_level)
    check_metrics_options(metrics_address, metrics_tls_dir, authenticated=metrics_authenticated)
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
        metrics_authenticated=metrics_authenticated,
    )

    async def main() -> None:
        collectors = monitoring.collectors(namespace, secrets_in_use(settings))
        manager = Manager(
            controllers(settings),
            kubeconfig=kubeconfig,
            context=context,
            lease=Lease(namespace, names.OPERATOR_LEASE),
            timing=TIMING,
            tasks=[collector.task for collector in collectors],
        )
        for collector in collectors:
            manager.registry.register(collector)
        login = MetricsLogin(metrics_tls_dir, kubeconfig, context) if metrics_tls_dir else None
        async with probes(manager.routes(), health_address, metrics_address, login=login):
            await manager.run()

    process.serve(main)


def register(app: typer.Typer) -> None:
    app.command()(operator)
