"""`cdi-async deploy`, `undeploy` and `takeover`."""

import sys
from typing import Annotated

import typer

from cdi_async.cli import logs, process
from cdi_async.cli.options import InstallNamespace, Kubeconfig, KubeContext, namespace_option
from cdi_async.transfer.settings import DEFAULT_NAMESPACE

Timeout = Annotated[float, typer.Option(metavar="S", min=0, help="How many seconds to wait.")]


def deploy(
    kubeconfig: Kubeconfig = None,
    context: KubeContext = None,
    namespace: InstallNamespace = DEFAULT_NAMESPACE,
    name: Annotated[str, typer.Option("--name", metavar="NAME", help="The CDI resource's name.")] = "cdi",
    spec: Annotated[str, typer.Option(metavar="JSON", help="The CDI resource's spec.")] = "{}",
    rollout: Annotated[str, typer.Option(metavar="ID", help="Wait for the operator that was given this too.")] = "",
    timeout: Timeout = 240,
) -> None:
    """Apply the CDI resource and wait until it is Deployed. The Helm chart runs this."""
    import msgspec

    from cdi_async.admin.deploy import deploy
    from cdi_async.runtime import Json, connect

    logs.configure()
    try:
        wanted = msgspec.json.decode(spec, type=Json)
    except msgspec.DecodeError as error:
        raise typer.BadParameter(f"--spec must be a JSON object: {error}.") from error

    async def main() -> None:
        async with connect(kubeconfig, context=context) as client:
            await deploy(client, namespace, name, wanted, rollout=rollout, timeout=timeout)

    process.run(main)


def undeploy(
    kubeconfig: Kubeconfig = None,
    context: KubeContext = None,
    namespace: InstallNamespace = DEFAULT_NAMESPACE,
    timeout: Timeout = 240,
) -> None:
    """Delete the CDI resource and wait until it is gone. The Helm chart runs this."""
    from cdi_async.admin.undeploy import undeploy
    from cdi_async.runtime import connect

    logs.configure()

    async def main() -> None:
        async with connect(kubeconfig, context=context) as client:
            await undeploy(client, namespace, timeout=timeout)

    process.run(main)


def takeover(
    kubeconfig: Kubeconfig = None,
    context: KubeContext = None,
    namespace: Annotated[str | None, namespace_option("Upstream CDI's namespace. Default: where it runs.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Change nothing; say what would be done.")] = False,
    timeout: Timeout = 120,
) -> None:
    """Prepare a cluster that runs upstream CDI for the chart.

    It prints the values to install the Helm chart with. Volumes stay.
    """
    import yaml

    from cdi_async.admin.takeover import take_over
    from cdi_async.runtime import connect

    logs.configure(logs.Level.WARNING)

    async def main() -> None:
        async with connect(kubeconfig, context=context, dry_run=dry_run) as client:
            values = await take_over(client, namespace, timeout=timeout, say=lambda line: print(line, file=sys.stderr))
        print(yaml.safe_dump(values, sort_keys=False), end="")

    process.run(main)


def register(app: typer.Typer) -> None:
    for command in (deploy, undeploy, takeover):
        app.command()(command)
