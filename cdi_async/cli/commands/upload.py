"""`cdi-async upload`: a local image into a PVC."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from cdi_async.cli import logs, process
from cdi_async.cli.commands.import_disk import Format
from cdi_async.cli.options import Kubeconfig, KubeContext, LogLevel, Namespace, choice_option, parse_size


class AccessMode(StrEnum):
    READ_WRITE_ONCE = "ReadWriteOnce"
    READ_WRITE_MANY = "ReadWriteMany"
    READ_WRITE_ONCE_POD = "ReadWriteOncePod"


class VolumeMode(StrEnum):
    FILESYSTEM = "Filesystem"
    BLOCK = "Block"


def upload(
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="A disk image in any format that `import` reads, or - for a pipe.")
    ],
    name: Annotated[
        str, typer.Argument(metavar="NAME", help="The PVC to make, or a PVC or DataVolume that awaits an upload.")
    ],
    size: Annotated[
        int | None, typer.Option(parser=parse_size, metavar="10Gi", help="The disk's size. Default: the image's own.")
    ] = None,
    namespace: Namespace = "",
    storage_class: Annotated[str | None, typer.Option(metavar="NAME", help="Default: the cluster's.")] = None,
    access_mode: Annotated[AccessMode | None, choice_option(AccessMode, "Default: as the StorageProfile says.")] = None,
    volume_mode: Annotated[VolumeMode | None, choice_option(VolumeMode, "Default: as the StorageProfile says.")] = None,
    archive: Annotated[bool, typer.Option("--archive", help="FILE is a tar archive of files.")] = False,
    image_format: Annotated[
        Format, typer.Option("--format", case_sensitive=False, help="raw: write FILE's bytes as they are.")
    ] = Format.AUTO,
    checksum: Annotated[
        str, typer.Option(metavar="sha256:HEX", help="Fail unless FILE arrives with this md5, sha1, sha256 or sha512.")
    ] = "",
    member: Annotated[str, typer.Option(metavar="NAME", help="The disk to take from an archive of several.")] = "",
    data_volume: Annotated[
        bool, typer.Option("--data-volume", help="Create a DataVolume, so that a virtual machine waits for the disk.")
    ] = False,
    uploadproxy_url: Annotated[
        str, typer.Option(metavar="URL", help="Default: the address in the CDIConfig, else a kubectl port-forward.")
    ] = "",
    ca_file: Annotated[Path | None, typer.Option(metavar="F", help="Also trust these PEM certificates.")] = None,
    insecure: Annotated[bool, typer.Option("--insecure", help="Do not check the proxy's certificate.")] = False,
    wait_secs: Annotated[
        int, typer.Option(metavar="S", min=1, help="Seconds to wait for the upload pod, or for a broken link to mend.")
    ] = 300,
    kubeconfig: Kubeconfig = None,
    context: KubeContext = None,
    log_level: LogLevel = logs.Level.WARNING,
) -> None:
    """Upload a local disk image into a PersistentVolumeClaim. Run it again to continue an interrupted one."""
    from cdi_async.admin import upload as admin
    from cdi_async.admin.proxy_route import RouteOptions
    from cdi_async.images.terminal import progress_bar
    from cdi_async.runtime import Key, connect

    logs.configure(log_level)
    flags = [f"--{flag}={value}" for flag, value in (("kubeconfig", kubeconfig), ("context", context)) if value]
    request = admin.Upload(
        path=file,
        name=name,
        namespace=namespace,
        size=size,
        storage_class=storage_class,
        access_mode=access_mode.value if access_mode else "",
        volume_mode=volume_mode.value if volume_mode else "",
        archive=archive,
        verbatim=image_format is Format.RAW,
        checksum=checksum,
        member=member.strip(),
        data_volume=data_volume,
        wait_seconds=wait_secs,
        route=RouteOptions(url=uploadproxy_url, ca_file=ca_file, insecure=insecure, kubectl_flags=flags),
    )

    async def main() -> Key:
        async with connect(kubeconfig, context=context) as client:
            with progress_bar() as show:
                return await admin.upload(client, request, lambda text: print(text, file=sys.stderr), show)

    print(f"Uploaded into {process.run(main)}.")


def register(app: typer.Typer) -> None:
    app.command()(upload)
