"""`cdi-async import`: an image onto a local file or device, with no cluster."""

import gc
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from cdi_async.api.names import MAX_CONNECTIONS
from cdi_async.cli import logs, process
from cdi_async.cli.logs import Level
from cdi_async.cli.options import LogLevel, parse_size


class Format(StrEnum):
    AUTO = "auto"
    RAW = "raw"


def import_disk(
    source: Annotated[
        str,
        typer.Argument(
            metavar="SOURCE", help="A file, - for standard input, or an http(s)://, s3://, gs:// or docker:// URL."
        ),
    ],
    dest: Annotated[
        Path, typer.Argument(metavar="DEST", help="A raw file or a block device; with --archive, a directory.")
    ],
    size: Annotated[
        int | None,
        typer.Option(
            parser=parse_size, metavar="16Mi", help="The disk's size: smaller images grow, larger are refused."
        ),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Write over an existing DEST.")] = False,
    checksum: Annotated[
        str | None, typer.Option(metavar="sha256:HEX", help="Of SOURCE as it is downloaded. Also md5, sha1, sha512.")
    ] = None,
    member: Annotated[
        str | None, typer.Option(metavar="NAME", help="Which disk to take from a tar, OVA or zip that has several.")
    ] = None,
    archive: Annotated[bool, typer.Option("--archive", help="SOURCE is a tar archive of files.")] = False,
    image_format: Annotated[
        Format,
        typer.Option(
            "--format", case_sensitive=False, help="raw: write SOURCE's bytes as they are, whatever they are."
        ),
    ] = Format.AUTO,
    preallocate: Annotated[bool, typer.Option("--preallocate", help="Allocate the whole disk, zeros too.")] = False,
    spool_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="For images that need a spool. Default: beside DEST, or $TMPDIR.")
    ] = None,
    ca_file: Annotated[
        list[Path] | None, typer.Option(metavar="F", help="Also trust these PEM certificates. Repeatable.")
    ] = None,
    insecure: Annotated[
        bool, typer.Option("--insecure", help="Do not check certificates, and let a registry speak plain HTTP.")
    ] = False,
    header: Annotated[
        list[str] | None,
        typer.Option("--header", "-H", metavar="'NAME: VALUE'", help="For an http(s) URL's own origin. Repeatable."),
    ] = None,
    user: Annotated[
        str | None,
        typer.Option(metavar="USER[:PASSWORD]", help="A login or an S3 key. Default password: $CDI_ASYNC_PASSWORD."),
    ] = None,
    auth_file: Annotated[
        Path | None, typer.Option(metavar="F", help="A Docker config.json, or a Google service account's key.")
    ] = None,
    endpoint: Annotated[str | None, typer.Option(metavar="URL", help="The server for s3:// or gs://.")] = None,
    arch: Annotated[
        str | None, typer.Option(metavar="amd64", help="A container image's architecture. Default: this machine's.")
    ] = None,
    digest: Annotated[
        bool, typer.Option("--digest", help="Also print SOURCE's SHA-256, as a volume's receipt would record it.")
    ] = False,
    connections: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=1, max=MAX_CONNECTIONS, help="The most connections that a download may use. Default: 8."
        ),
    ] = None,
    log_level: LogLevel = Level.WARNING,
) -> None:
    """Convert a disk image to a raw file or onto a block device. It needs no cluster."""
    gc.freeze()  # Spares the collector a scan of all loaded modules.
    from cdi_async.images.local import LocalImport, import_locally
    from cdi_async.images.terminal import progress_bar, summary

    logs.configure(log_level)
    request = LocalImport(
        source=source,
        dest=dest,
        size=size,
        force=force,
        archive=archive,
        verbatim=image_format is Format.RAW,
        preallocate=preallocate,
        checksum=checksum,
        member=member,
        digest=digest,
        spool=spool_dir,
        ca_files=tuple(ca_file or ()),
        insecure=insecure,
        headers=tuple(header or ()),
        user=user,
        auth_file=auth_file,
        endpoint=endpoint,
        architecture=arch,
        connections=connections,
    )
    with progress_bar() as show:
        imported = process.run(lambda: import_locally(request, show))
    print(summary(imported, dest))
    if digest:
        print(imported.digest)


def register(app: typer.Typer) -> None:
    app.command("import")(import_disk)
