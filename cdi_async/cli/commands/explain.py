"""`cdi-async explain` and `status`: the progress of volumes, and what blocks them."""

from enum import StrEnum
from typing import Annotated

import typer

from cdi_async.cli import logs, process
from cdi_async.cli.options import Kubeconfig, KubeContext, Namespace
from cdi_async.errors import UserError

BLOCKED = 3  # The exit status of `explain --check`. 1 and 2 say that the question could not be answered.


class Format(StrEnum):
    TEXT = "text"
    JSON = "json"


Output = Annotated[Format, typer.Option("--output", "-o", case_sensitive=False, help="The form of the answer.")]


def explain(
    subject: Annotated[
        list[str],
        typer.Argument(metavar="KIND/NAME", help="dv/NAME, pvc/NAME, datasource/NAME or dataimportcron/NAME."),
    ],
    namespace: Namespace = "",
    kubeconfig: Kubeconfig = None,
    context: KubeContext = None,
    output: Output = Format.TEXT,
    check: Annotated[bool, typer.Option("--check", help=f"Exit with {BLOCKED} if something blocks.")] = False,
) -> None:
    """Show what a volume waits for, and the remedy.

    It prints the chain from an object through PVC, pod and source, and marks the link that blocks. For a
    finished volume it shows where the content came from.
    """
    from cdi_async.admin import explain as admin
    from cdi_async.admin.terminal import console, print_json
    from cdi_async.runtime import Key, connect

    logs.configure(logs.Level.WARNING)
    try:
        kind, name = admin.parse_subject(*subject)
    except UserError as error:
        raise typer.BadParameter(str(error)) from error

    async def main() -> admin.Link:
        async with connect(kubeconfig, context=context) as client:
            return await admin.explain(client, kind, Key(namespace or client.namespace, name))

    chain = process.run(main)
    if output is Format.JSON:
        print_json(admin.document(chain))
    else:
        console().print(admin.draw(chain))
    if check and admin.blocker(chain):
        raise typer.Exit(BLOCKED)


def status(
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Keep the table up to date until interrupted.")] = False,
    namespace: Namespace = "",
    everywhere: Annotated[bool, typer.Option("--all-namespaces", "-A", help="Look in every namespace.")] = False,
    kubeconfig: Kubeconfig = None,
    context: KubeContext = None,
    output: Output = Format.TEXT,
    image: Annotated[
        str | None, typer.Option("--from", metavar="DIGEST", help="List the volumes that descend from this image.")
    ] = None,
) -> None:
    """List the unfinished transfers.

    Each has its progress, rate and time left, or why it waits.
    """
    from cdi_async.admin import descendants
    from cdi_async.admin import status as admin
    from cdi_async.admin.terminal import console, print_json
    from cdi_async.runtime import connect

    logs.configure(logs.Level.WARNING)
    try:
        digest = "" if image is None else descendants.parse_digest(image)
    except UserError as error:
        raise typer.BadParameter(str(error), param_hint="--from") from error
    if digest and watch:
        raise typer.BadParameter("It lists finished volumes once. Leave out --watch.", param_hint="--from")
    as_json = output is Format.JSON

    async def main() -> None:
        async with connect(kubeconfig, context=context) as client:
            where, screen = "" if everywhere else namespace or client.namespace, console()
            if watch:
                await (admin.watch_json(client, where) if as_json else admin.watch(client, where, screen))
            elif as_json:
                found = descendants.descendants(client, where, digest) if digest else admin.transfers(client, where)
                print_json({"items": await found})
            elif digest:
                screen.print(descendants.table(await descendants.descendants(client, where, digest), where, digest))
            else:
                screen.print(admin.table(await admin.transfers(client, where), where, screen))

    (process.serve if watch else process.run)(main)


def register(app: typer.Typer) -> None:
    app.command()(explain)
    app.command()(status)
