"""`cdi-async serve`: the two servers that the operator deploys."""

import asyncio
from contextlib import AbstractAsyncContextManager
from datetime import timedelta
from pathlib import Path
from typing import Annotated

import typer

from cdi_async.cli import logs, process
from cdi_async.cli.cdi_flags import LONGEST_TOKEN
from cdi_async.cli.options import Kubeconfig, LogLevel, MetricsAuthenticated, address_option, host_and_port
from cdi_async.net import footprint

serve = typer.Typer(no_args_is_help=True, help="Run one of the installation's servers.")

Address = Annotated[str, address_option("Where to serve HTTPS.")]
TlsDirectory = Annotated[Path, typer.Option(metavar="D", help="Holds the server's tls.crt and tls.key.")]


@serve.command()
def apiserver(
    tls_dir: TlsDirectory,
    signing_key: Annotated[Path, typer.Option(metavar="F", help="The RSA key that signs tokens.")],
    address: Address = ":8443",
    token_lifetime: Annotated[int, typer.Option(metavar="S", min=1, max=LONGEST_TOKEN, help="In seconds.")] = 300,
    metrics_authenticated: MetricsAuthenticated = False,
    kubeconfig: Kubeconfig = None,
    log_level: LogLevel = logs.Level.INFO,
) -> None:
    """Serve upload tokens and the admission webhooks."""
    footprint.import_aiohttp()
    from cdi_async.servers.apiserver import api_server

    server = api_server(
        host_and_port(address),
        tls_directory=tls_dir,
        signing_key=signing_key,
        token_lifetime=timedelta(seconds=token_lifetime),
        metrics_authenticated=metrics_authenticated,
        kubeconfig=kubeconfig,
    )
    _until_stopped(server, log_level)


@serve.command()
def uploadproxy(
    tls_dir: TlsDirectory,
    client_tls_dir: Annotated[Path, typer.Option(metavar="D", help="Holds the tls.crt and tls.key shown to pods.")],
    server_ca: Annotated[Path, typer.Option(metavar="F", help="The authorities of upload pods.")],
    public_key: Annotated[Path, typer.Option(metavar="F", help="The RSA key that verifies tokens.")],
    address: Address = ":8443",
    metrics_authenticated: MetricsAuthenticated = False,
    kubeconfig: Kubeconfig = None,
    log_level: LogLevel = logs.Level.INFO,
) -> None:
    """Pass uploads on to the pods of their PVCs."""
    footprint.import_aiohttp()
    from cdi_async.servers.upload_proxy import upload_proxy

    server = upload_proxy(
        host_and_port(address),
        tls_directory=tls_dir,
        client_tls_directory=client_tls_dir,
        server_authorities=server_ca,
        public_key=public_key,
        metrics_authenticated=metrics_authenticated,
        kubeconfig=kubeconfig,
    )
    _until_stopped(server, log_level)


def _until_stopped(server: AbstractAsyncContextManager[int], log_level: logs.Level) -> None:
    async def main() -> None:
        async with server:
            await asyncio.Event().wait()

    logs.configure(log_level)
    process.serve(main)


def register(app: typer.Typer) -> None:
    app.add_typer(serve, name="serve")
