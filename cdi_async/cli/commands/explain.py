"""`cdi-async explain` and `status`: the progress of volumes, and what blocks them."""

from typing import Annotated

import typer

from cdi_async.cli import logs, process
from cdi_async.cli.options import Kubeconfig, KubeContext, Namespace
from cdi_async.errors import UserError


def explain(
    subject: Annotated[
        list[str],
        typer.Argument(metavar="KIND/NAME", help="dv/NAME, pvc/NAME, datasource/NAME or dataimportcron/NAME."),
    ],
    namespace: Namespace = "",
    kubeconfig: Kubeconfig = None,
    context: KubeContext = None,
) -> None:
    """Show what a volume waits for, and the remedy.

    It prints the chain from an object through claim, pod and source, and marks the link that blocks.
    """
    from cdi_async.admin import explain as admin
    from cdi_async.admin.terminal import console
    from cdi_async.runtime import Key, connect

    logs.configure(logs.Level.WARNING)
    try:
        kind, name = admin.parse_subject(*subject)
    except UserError as error:
        raise typer.BadParameter(str(error)) from error

    async def main() -> admin.Link:
        async with connect(kubeconfig, context=context) as client:
            return await admin.explain(client, kind, Key(namespace or client.namespace, name))

    console().print(admin.draw(process.run(main)))


def status(
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Keep the table up to date until interrupted.")] = False,
    namespace: Namespace = "",
    everywhere: Annotated[bool, typer.Option("--all-namespaces", "-A", help="Look in every namespace.")] = False,
    kubeconfig: Kubeconfig = None,
    context: KubeContext = None,
) -> None:
    """List the unfinished transfers.

    Each has its progress, rate and time left, or why it waits.
    """
    from cdi_async.admin import status as admin
    from cdi_async.admin.terminal import console
    from cdi_async.runtime import connect

    logs.configure(logs.Level.WARNING)

    async def main() -> None:
        async with connect(kubeconfig, context=context) as client:
            where, screen = "" if everywhere else namespace or client.namespace, console()
            if watch:
                await admin.watch(client, where, screen)
            else:
                screen.print(admin.table(await admin.transfers(client, where), where, screen))

    (process.serve if watch else process.run)(main)


def register(app: typer.Typer) -> None:
    app.command()(explain)
    app.command()(status)
