"""Options that several subcommands share. A malformed value is a usage error, with the exit status 2."""

from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import Annotated, TypeVar

import typer

from cdi_async import reconcilers
from cdi_async.cli.logs import Level
from cdi_async.errors import UserError

T = TypeVar("T")


def checked_by(check: Callable[[str], object]) -> Callable[[T], T]:
    """Make an option callback that reports a `UserError` from `check` as a usage error."""

    def callback(value: T) -> T:
        try:
            if isinstance(value, str):
                check(value)
        except UserError as error:
            raise typer.BadParameter(str(error)) from error
        return value

    return callback


def host_and_port(address: str) -> tuple[str | None, int]:
    """Parse HOST:PORT. The host is None for all interfaces, as in `:8444`."""
    host, colon, port = address.strip().rpartition(":")
    if not (colon and port.isascii() and port.isdecimal() and len(port) < 6 and int(port) < 65536):
        raise UserError(f"{address!r} is not an address. Write it as HOST:PORT, such as 127.0.0.1:8444.")
    return host.strip("[]") or None, int(port)


def check_metrics_options(address: str | None, tls_directory: Path | None, *, authenticated: bool) -> None:
    if authenticated and not (address and tls_directory):
        raise typer.BadParameter(
            "--metrics-authenticated needs --metrics-address and --metrics-tls-dir, so that no token travels in clear."
        )
    if tls_directory and not authenticated:
        raise typer.BadParameter("--metrics-tls-dir has no effect alone. Add --metrics-authenticated.")
    if tls_directory and not tls_directory.is_dir():
        raise typer.BadParameter(f"{tls_directory} is not a directory. Give --metrics-tls-dir the one with tls.crt.")


def parse_size(text: str) -> int:
    from cdi_async.api import quantity

    try:
        size = quantity.parse(text)
    except quantity.QuantityError as error:
        raise typer.BadParameter(str(error)) from error
    if not 1 <= size < 1 << 63:
        raise typer.BadParameter(f"{text!r} is not the size of a disk. Write it like 512Mi, 10Gi or 20G.")
    return quantity.to_bytes(text)


def namespace_option(meaning: str, *, required: bool = False) -> object:
    """A --namespace option. Unless `required`, an empty name means the default, as with kubectl."""
    check = checked_by(lambda name: (name or required) and reconcilers.checked_namespace(name))
    return typer.Option("--namespace", "-n", metavar="NAME", callback=check, help=meaning)


def address_option(meaning: str) -> object:
    return typer.Option(metavar="HOST:PORT", callback=checked_by(host_and_port), help=meaning)


def choice_option(choices: type[StrEnum], meaning: str) -> object:
    """A case-insensitive choice, whose help shows the spelling that Kubernetes uses."""
    return typer.Option(case_sensitive=False, metavar="|".join(choices), help=meaning)


Kubeconfig = Annotated[
    Path | None,
    typer.Option("--kubeconfig", metavar="F", help="Default: $KUBECONFIG, the pod's account, or ~/.kube/config."),
]
KubeContext = Annotated[str | None, typer.Option("--context", metavar="C", help="The kubeconfig's context to use.")]
Namespace = Annotated[str, namespace_option("Default: the kubeconfig's.")]
InstallNamespace = Annotated[str, namespace_option("The namespace that CDI is installed in.", required=True)]
HealthAddress = Annotated[
    str | None, address_option("Where /healthz, /readyz and /metrics are. Default: 127.0.0.1:8444; in a pod, :8444.")
]
MetricsAddress = Annotated[str | None, address_option("Serve them here as well.")]
MetricsAuthenticated = Annotated[
    bool,
    typer.Option("--metrics-authenticated", help="Serve /metrics only to a bearer token that may get that path."),
]
MetricsTlsDirectory = Annotated[
    Path | None,
    typer.Option(metavar="D", help="With --metrics-authenticated: holds the tls.crt and tls.key of --metrics-address."),
]
LogLevel = Annotated[Level, choice_option(Level, "The least that is logged.")]
